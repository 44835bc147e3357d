"""The node's side of volumes: their disks, and the copies that are made of them."""
