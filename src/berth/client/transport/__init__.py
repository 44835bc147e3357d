"""How the client's requests reach a server."""
