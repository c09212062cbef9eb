"""Widgets for browsing episodes and tasks."""
