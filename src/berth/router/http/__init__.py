"""The syntax of HTTP/1.1, with no I/O. The server's tunnels and stream workers use it too."""
