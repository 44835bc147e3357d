"""What a manifest must obey beyond its types."""
