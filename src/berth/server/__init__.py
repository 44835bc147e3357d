"""The server: an asyncio shell around the engine, with its HTTP API and its node links."""
