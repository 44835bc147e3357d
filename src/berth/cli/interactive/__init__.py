"""Following work while it runs: progress, logs and terminals."""
