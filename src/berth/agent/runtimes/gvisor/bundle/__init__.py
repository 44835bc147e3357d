"""What a sandbox is made from: its spec, and the OCI bundle and root file system that runsc reads."""
