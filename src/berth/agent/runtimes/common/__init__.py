"""What several runtimes use."""
