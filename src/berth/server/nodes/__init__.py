"""The server's end of its connections to nodes: links, tunnels and snapshot transfers."""
