"""What users write: manifests, and the specs and tasks in them."""
