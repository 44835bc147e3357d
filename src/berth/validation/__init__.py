"""What the parts of a manifest that several kinds share must obey, beyond their types."""
