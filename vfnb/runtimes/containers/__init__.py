"""Sandboxes that are containers: Docker, Podman and Compose."""
