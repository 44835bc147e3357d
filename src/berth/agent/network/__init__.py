"""The ports that a node listens on, apart from its router's."""
