"""The syntax of HTTP/1.1, and what HTTP/2 becomes in it, with no I/O. Stream workers use it too."""
