"""The explorer: one viewer for a run, a comparison, a taskset and the HTML export."""
