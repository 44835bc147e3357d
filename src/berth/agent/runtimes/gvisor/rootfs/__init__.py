"""A sandbox's files: images, the host's files, and the OCI bundle that runsc reads."""
