"""The server's end of its connections to nodes: the node links, and the tunnels to actors' guests."""
