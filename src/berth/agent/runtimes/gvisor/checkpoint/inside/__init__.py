"""A program that runs inside a sandbox, on a copy of Berth's Python. It keeps to the standard library."""
