"""The tables as they are today. A test holds the migrations to this.

Rows are JSON bodies of the types in `berth.kinds.catalog.any_row`, with columns only for what is looked up. The
database is a durable map and not a state machine: every decision is made in the core.
"""

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, MetaData, Table, Text, text

metadata = MetaData()

_NAME = Text().with_variant(Text(collation="C"), "postgresql")
"""Ordered by bytes, as in SQLite and in Python, whatever the database's locale."""
_HAS_DUE_DATE = text("due_at IS NOT NULL")
HAS_FAILED = text("""body LIKE '%"failure":{"reason":%'""")
"""Of a workload that Berth has stopped trying. No user's text can match, since JSON escapes its quotes."""


def _bodies_by_id(name: str) -> Table:
    return Table(name, metadata, Column("id", _NAME, primary_key=True), Column("body", Text, nullable=False))


objects = Table(
    "objects",
    metadata,
    Column("kind", _NAME, primary_key=True),
    Column("namespace", _NAME, primary_key=True),
    Column("name", _NAME, primary_key=True),
    Column("live", Boolean, nullable=False),
    Column("due_at", Double),
    Column("body", Text, nullable=False),
    # A server starts by reading what is live, and this keeps that from costing a pass over what is dormant.
    Index("live_objects", "live", sqlite_where=text("live = 1"), postgresql_where=text("live")),
    Index("due_objects", "due_at", sqlite_where=_HAS_DUE_DATE, postgresql_where=_HAS_DUE_DATE),
    Index("failed_objects", "kind", "namespace", "name", sqlite_where=HAS_FAILED, postgresql_where=HAS_FAILED),
)

records = _bodies_by_id("records")

events = Table(
    "events",
    metadata,
    Column("seq", BigInteger, primary_key=True, autoincrement=False),
    Column("kind", _NAME, nullable=False),
    Column("namespace", _NAME, nullable=False),
    Column("name", _NAME, nullable=False),
    Column("body", Text, nullable=False),
)

tokens = _bodies_by_id("tokens")

shared_keys = _bodies_by_id("shared_keys")
"""What servers agree on: which keys and which snapshot store belong with this database. No backup has it."""

# The rest are used only on PostgreSQL, where several servers share the database.

leader = Table(
    "leader",
    metadata,
    Column("id", _NAME, primary_key=True),
    Column("epoch", BigInteger, nullable=False, unique=True),
    Column("server", Text, nullable=False),
    Column("address", Text, nullable=False),
    Column("expires_at", Double, nullable=False),
)

servers = Table(
    "servers",
    metadata,
    Column("id", _NAME, primary_key=True),
    Column("address", Text, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("reached_at", Double),
)
