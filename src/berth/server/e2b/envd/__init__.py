"""What E2B's daemon in a sandbox serves: processes and files. Here an actor's guest does the work."""
