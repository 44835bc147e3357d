"""The agent's connections to the server."""
