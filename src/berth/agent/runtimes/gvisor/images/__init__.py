"""Where a sandbox's files come from: OCI images, the host, and snapshots' copies of the host's files."""
