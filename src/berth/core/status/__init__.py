"""What users are shown of objects."""
