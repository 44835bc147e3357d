"""What can be asked of a volume, whichever object holds it."""
