"""Generates the reference from the code. Each module renders the page of its name in docs/reference/."""
