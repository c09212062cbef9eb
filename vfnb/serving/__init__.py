"""Episodes made outside the run's process: in worker processes, on Ray, or by an env server."""
