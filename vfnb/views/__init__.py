"""How things are shown: cards of HTML, plots, widgets, terminal text and exported files."""
