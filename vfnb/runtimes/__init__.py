"""Sandboxes in which commands run. `base.Runtime` is the interface, and `backends/` has a module for each kind."""
