"""The supervisor: a process that runs local sandboxes' commands, and cleans up however vfnb's own process ends.

One small interpreter, the fork server, forks a supervisor for each sandbox, which takes a millisecond where starting
Python takes fifteen. It runs without site-packages, so these modules import only the standard library.
"""
