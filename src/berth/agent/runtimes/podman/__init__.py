"""The Podman runtime: a task is a container."""
