"""Whether a request fits, and where: quota, flavors, nodes, topology and cores. Nothing here changes a record."""
