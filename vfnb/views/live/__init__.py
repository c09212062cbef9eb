"""Live displays: one model of the progress of a run, a check or a prompt search, and its renderers."""
