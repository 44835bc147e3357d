"""What the server and the client expect of a guest that runs code in a kernel."""

MAX_LINE_BYTES = 16 << 20
MAX_OUTPUT_BYTES = 50 << 20
"""More than a guest sends for one execution."""
TABLE = "application/vnd.berth.table+json"
"""The media type of a DataFrame's columns, by name."""
