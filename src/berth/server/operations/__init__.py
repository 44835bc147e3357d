"""What can be asked of Berth, with no HTTP in it."""
