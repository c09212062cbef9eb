"""Exports an Env as an installable package."""
