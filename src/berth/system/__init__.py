"""The operating system and the event loop, as servers and agents both use them."""
