"""A live sandbox: its processes, its containers and its limits."""
