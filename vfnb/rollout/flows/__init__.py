"""Flows, which say who takes part in an episode and in what order."""
