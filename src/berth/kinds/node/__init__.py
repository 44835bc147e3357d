"""Node and CpuPools, as users see them. The nodes themselves are the core's, in `core.nodes`."""
