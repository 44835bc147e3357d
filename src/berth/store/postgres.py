"""Connecting to PostgreSQL so that it behaves as SQLite does, and so that a lost connection is soon noticed."""

from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Dumper, Loader
from sqlalchemy import URL, Engine, create_engine, event

from berth.store.json_rows import escape, unescape

_CONNECTION = {
    "application_name": "berth",
    "client_encoding": "UTF8",
    "connect_timeout": "3",
    "tcp_user_timeout": "5000",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
    "keepalives_count": "3",
}


def engine_for(url: URL) -> Engine:
    """Settings in the URL's query win over ours."""
    url = url.set(drivername="postgresql+psycopg", query=_CONNECTION | dict(url.query))
    engine = create_engine(url, hide_parameters=True, isolation_level="READ COMMITTED")
    event.listen(engine, "connect", _configure)
    return engine


def _configure(connection: psycopg.Connection[Any], _: object) -> None:
    # Weaker than this, a crash of the database would lose writes that were acknowledged.
    if connection.execute("SELECT current_setting('synchronous_commit') = 'off'").fetchone() == (True,):
        connection.execute("SET synchronous_commit = on")
    connection.commit()
    connection.adapters.register_dumper(str, _TextDumper)
    connection.adapters.register_loader("text", _TextLoader)


class _TextDumper(Dumper):
    def dump(self, obj: str) -> bytes:
        return escape(obj).encode()


class _TextLoader(Loader):
    def load(self, data: Buffer) -> str:
        return unescape(str(data, "utf-8"))
