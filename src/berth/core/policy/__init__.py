"""All that the core asks of a kind. `base.Policy` only reads; `handlers.Handlers` records what happens."""
