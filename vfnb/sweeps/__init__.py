"""Sweeps: a run for each environment, model, system prompt and sampling, under shared limits."""

from vfnb.sweeps.running import sweep

__all__ = ["sweep"]
