"""Commands that work on objects of any kind."""
