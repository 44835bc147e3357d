"""Where requests come from: HTTP and TCP clients, other nodes' routers, and the agent itself."""
