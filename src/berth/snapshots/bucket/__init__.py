"""Snapshots in an object store, such as S3."""
