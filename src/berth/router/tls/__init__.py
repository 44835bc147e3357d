"""TLS at the router: which certificate a host gets, and the connection inside."""
