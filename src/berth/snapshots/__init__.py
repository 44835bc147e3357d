"""Where snapshots are kept, on a node and at the server, and the format in which they travel."""
