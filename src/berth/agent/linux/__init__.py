"""What the runtimes need of Linux: processes, cgroups and network namespaces."""
