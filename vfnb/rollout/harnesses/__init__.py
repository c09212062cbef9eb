"""Harnesses: the loops around a model."""
