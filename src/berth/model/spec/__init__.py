"""What users write: the parts of manifests that are no one kind's own."""
