"""Running one worker's share of a pipeline, with no I/O."""
