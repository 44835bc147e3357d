"""A sandbox's network: its namespace and packet filter, its port forwards, and its outbound traffic."""
