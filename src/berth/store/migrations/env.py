"""Alembic's entry point. `berth.store.database` passes in the connection, already in a transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
