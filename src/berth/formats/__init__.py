"""Manifests as people write them, read into the model: `files` finds and parses, `native` checks."""
