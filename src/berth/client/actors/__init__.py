"""The SDK's actors: commands, files, ports and snapshots."""
