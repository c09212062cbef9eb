"""The env server, which plays episodes on request, and its client."""
