"""Commands for jobs, queues, services and streams."""
