"""The server's memory: the records of live work, and the indexes over them. `cluster.Cluster` holds its parts."""
