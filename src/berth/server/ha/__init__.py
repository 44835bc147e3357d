"""High availability: several servers on one PostgreSQL database, of which one leads."""
