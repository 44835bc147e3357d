"""What this host has and can do."""
