"""What the agent needs of Linux: processes, cgroups, CPU affinity and systemd."""
