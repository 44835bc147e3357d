"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "objects",
        sa.Column("kind", NAME, primary_key=True),
        sa.Column("namespace", NAME, primary_key=True),
        sa.Column("name", NAME, primary_key=True),
        sa.Column("live", sa.Boolean, nullable=False),
        sa.Column("due_at", sa.Double),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_index(
        "live_objects", "objects", ["live"], sqlite_where=sa.text("live = 1"), postgresql_where=sa.text("live")
    )
    due = sa.text("due_at IS NOT NULL")
    op.create_index("due_objects", "objects", ["due_at"], sqlite_where=due, postgresql_where=due)
    failed = sa.text("""body LIKE '%"failure":{"reason":%'""")
    op.create_index(
        "failed_objects", "objects", ["kind", "namespace", "name"], sqlite_where=failed, postgresql_where=failed
    )
    for name in ("records", "tokens", "shared_keys"):
        op.create_table(name, sa.Column("id", NAME, primary_key=True), sa.Column("body", sa.Text, nullable=False))
    op.create_table(
        "events",
        sa.Column("seq", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("kind", NAME, nullable=False),
        sa.Column("namespace", NAME, nullable=False),
        sa.Column("name", NAME, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_table(
        "leader",
        sa.Column("id", NAME, primary_key=True),
        sa.Column("epoch", sa.BigInteger, nullable=False, unique=True),
        sa.Column("server", sa.Text, nullable=False),
        sa.Column("address", sa.Text, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
    )
    op.create_table(
        "servers",
        sa.Column("id", NAME, primary_key=True),
        sa.Column("address", sa.Text, nullable=False),
        sa.Column("seen_at", sa.Double, nullable=False),
    )
