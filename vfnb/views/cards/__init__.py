"""Static HTML for each kind of result."""
