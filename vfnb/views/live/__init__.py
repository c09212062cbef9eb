"""Displays of work in progress."""
