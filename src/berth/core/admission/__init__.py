"""Checking and applying what users submit."""
