"""Operations on the cluster as a whole: its status, nodes, tokens and backups."""
