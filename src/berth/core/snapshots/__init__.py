"""Where snapshots are, who needs them, and when they go."""
