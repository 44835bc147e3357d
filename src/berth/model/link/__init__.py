"""What travels between an agent and the server."""
