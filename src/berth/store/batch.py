"""A batch: rows and events frozen as text, to be written in one transaction on another thread."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import chain

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, Table

from berth.core.records.objects import Row, RowId, Stored
from berth.model.api.status import Event
from berth.model.names import Key
from berth.store import json_rows, schema

MAX_EVENTS = 20_000
ROWS_PER_STATEMENT = 128

Values = tuple[object, ...]


class Batch(Struct):
    puts: dict[Table, list[Values]] = {}
    deletes: dict[Table, list[Values]] = {}
    events_kept_from: int | None = None

    def put(self, table: Table, *values: object) -> None:
        self.puts.setdefault(table, []).append(values)

    def delete(self, table: Table, *key: object) -> None:
        self.deletes.setdefault(table, []).append(key)

    def add_rows(self, rows: Mapping[RowId, Row | None], dormant: Callable[[Stored], bool]) -> None:
        for row_id, row in rows.items():
            if isinstance(row, Stored):
                live = not dormant(row)
                self.put(schema.objects, *row.key, live, None if live else row.due_at, encode(row))
            elif isinstance(row_id, Key):
                self.delete(schema.objects, *row_id)
            elif row:
                self.put(schema.records, row_id, encode(row))
            else:
                self.delete(schema.records, row_id)

    def add_events(self, events: Iterable[Event]) -> None:
        for event in events:
            self.put(schema.events, event.seq, event.kind, event.namespace or "", event.name, encode(event))
            if event.seq % 100 == 0:
                self.events_kept_from = event.seq - MAX_EVENTS + 100

    def write(self, connection: Connection) -> None:
        """Many rows to a statement: `executemany` would win back the interpreter lock once for each row.

        The statements go to the driver as text, since SQLAlchemy takes longer over a parameter than SQLite does.
        """
        for deleting, changes in ((True, self.deletes), (False, self.puts)):
            for table, rows in changes.items():
                if connection.dialect.name == "sqlite":
                    for chunk in _chunks(rows):
                        statement = (_delete if deleting else _upsert)(table, len(chunk))
                        connection.exec_driver_sql(statement, tuple(chain.from_iterable(chunk)))
                else:
                    for array in json_rows.arrays(rows):
                        connection.exec_driver_sql((_delete_each if deleting else _upsert_each)(table), (array,))
        if self.events_kept_from is not None:
            connection.execute(schema.events.delete().where(schema.events.c.seq < self.events_kept_from))


def encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _chunks(rows: Sequence[Values]) -> Iterator[Sequence[Values]]:
    return (rows[start : start + ROWS_PER_STATEMENT] for start in range(0, len(rows), ROWS_PER_STATEMENT))


def _insert(table: Table, rows: str) -> str:
    columns, key = table.columns.keys(), table.primary_key.columns.keys()
    updates = ", ".join(f"{column} = excluded.{column}" for column in columns if column not in key)
    return (
        f"INSERT INTO {table.name} ({', '.join(columns)}) {rows} ON CONFLICT ({', '.join(key)}) DO UPDATE SET {updates}"
    )


# For SQLite, with a parameter for each value.


@lru_cache(maxsize=256)
def _upsert(table: Table, count: int) -> str:
    return _insert(table, "VALUES " + ", ".join([f"({', '.join('?' * len(table.columns))})"] * count))


@lru_cache(maxsize=256)
def _delete(table: Table, count: int) -> str:
    match = " AND ".join(f"{column.name} = ?" for column in table.primary_key.columns)
    return f"DELETE FROM {table.name} WHERE ({') OR ('.join([match] * count)})"


# For PostgreSQL, with one parameter for all rows.


@cache
def _upsert_each(table: Table) -> str:
    return _insert(table, f"SELECT {', '.join(json_rows.values(table.columns))} FROM {json_rows.SOURCE}")


@cache
def _delete_each(table: Table) -> str:
    key = table.primary_key.columns
    match = f"({', '.join(key.keys())}) = ({', '.join(json_rows.values(key))})"
    return f"DELETE FROM {table.name} USING {json_rows.SOURCE} WHERE {match}"
