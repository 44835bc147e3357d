"""Built images, their versions and the builds that make them."""
