"""HTTP/1.1: reading requests, and relaying them and their responses."""
