"""How the CLI prints things."""
