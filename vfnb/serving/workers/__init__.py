"""Worker processes and Ray actors that play a run's episodes."""
