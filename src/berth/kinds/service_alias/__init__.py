"""ServiceAlias: another name inside the cluster, with ports of its own. `model.directory` follows it."""
