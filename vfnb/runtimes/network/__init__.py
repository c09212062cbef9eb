"""A sandbox's network: the policy, and the tunnels through it."""
