"""The HTTP API, one module for each group of routes. `table.route` registers them."""
