"""Dockerfiles. `syntax` cuts one into instructions, `recipe` says what they mean, and `context` packs their files."""
