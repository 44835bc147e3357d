"""Which attempt serves a request, and the wait until there is one."""
