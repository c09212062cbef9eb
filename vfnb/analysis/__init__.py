"""Frames and statistics of a saved run. Each statistic starts from `outcomes.Measure`, which scores the rows."""
