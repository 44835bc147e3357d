"""The store: the schema, its migrations, and atomic batches of rows."""
