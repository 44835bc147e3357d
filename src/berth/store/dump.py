"""All of a cluster's rows, out of one database and into another. Every function blocks."""

from collections.abc import Generator
from typing import Any

from sqlalchemy import Connection, Engine, literal, select

from berth.store import schema
from berth.store.batch import Batch

TABLES = {str(table.name): table for table in (schema.records, schema.objects, schema.events, schema.tokens)}
"""The others say which servers run, and hold the keys that those share. Neither is a part of the cluster's state."""
ROWS_PER_FETCH = 32
CHARS_PER_PAGE = 2**18

Page = list[dict[str, Any]]


def pages(engine: Engine) -> Generator[tuple[str, Page], None, None]:
    """Every table as it was at one moment. The connection is its own, and no writer waits for it."""
    with engine.connect() as connection:
        if engine.dialect.name != "sqlite":  # There, any transaction sees one moment.
            connection.execution_options(isolation_level="REPEATABLE READ")
        for name, table in TABLES.items():
            page, size_chars = Page(), 0
            for row in connection.execute(select(table).execution_options(yield_per=ROWS_PER_FETCH)):
                page.append({str(column.name): value for column, value in zip(table.columns, row, strict=True)})
                if (size_chars := size_chars + len(row.body)) >= CHARS_PER_PAGE:
                    yield name, page
                    page, size_chars = [], 0
            if page:
                yield name, page


def is_empty(connection: Connection) -> bool:
    """On PostgreSQL it stays so, but for this transaction's own rows, until that ends."""
    tables = schema.metadata.sorted_tables
    if connection.dialect.name != "sqlite":
        connection.exec_driver_sql(f"LOCK TABLE {', '.join(table.name for table in tables)} IN EXCLUSIVE MODE")
    return not any(connection.scalar(select(literal(1)).select_from(table).limit(1)) for table in tables)


def insert(connection: Connection, name: str, page: Page) -> None:
    batch, table = Batch(), TABLES[name]
    for row in page:
        batch.put(table, *(row[column.name] for column in table.columns))
    batch.write(connection)
