"""Connecting to PostgreSQL so that it behaves as SQLite does, and so that a lost or demoted primary is soon left.

Nothing is kept in a session, neither a setting nor a prepared statement, since a pooler may give each transaction
another one.
"""

from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Dumper, Loader
from sqlalchemy import URL, Engine, create_engine, event
from sqlalchemy.engine import ExceptionContext

from berth.store.json_rows import escape, unescape

_CONNECTION = {
    "application_name": "berth",
    "client_encoding": "UTF8",
    "connect_timeout": "3",
    "tcp_user_timeout": "5000",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
    "keepalives_count": "3",
    "target_session_attrs": "read-write",
}


def engine_for(url: URL) -> Engine:
    """Settings in the URL's query win over ours."""
    url = url.set(drivername="postgresql+psycopg", query=_CONNECTION | dict(url.query))
    engine = create_engine(
        url, hide_parameters=True, isolation_level="READ COMMITTED", connect_args={"prepare_threshold": None}
    )
    event.listen(engine, "do_connect", _Hosts().connect)
    event.listen(engine, "handle_error", _leave_if_demoted)
    return engine


class _Hosts:
    """Tries first the host that last answered. To wait for a dead one at each connection would cost a lease."""

    def __init__(self) -> None:
        self._last: tuple[str, str] | None = None

    def connect(self, _dialect: object, _record: object, _args: object, given: dict[str, Any]) -> object:
        connection = psycopg.connect(**given | self._in_order(given))
        self._last = connection.info.host, str(connection.info.port)
        connection.adapters.register_dumper(str, _TextDumper)
        connection.adapters.register_loader("text", _TextLoader)
        return connection

    def _in_order(self, given: dict[str, Any]) -> dict[str, Any]:
        hosts, ports = (str(given.get(name, "")).split(",") for name in ("host", "port"))
        if len(hosts) == 1 or len(ports) not in (1, len(hosts)) or "hostaddr" in given:
            return {}
        places = list(zip(hosts, ports * len(hosts), strict=False))
        places.sort(key=lambda place: (place[0], place[1] or "5432") != self._last)
        return {"host": ",".join(host for host, _ in places), "port": ",".join(port for _, port in places)}


def _leave_if_demoted(failure: ExceptionContext) -> None:
    """Every pooled connection leads to the same server, so all are dropped, and new ones look for the primary."""
    if isinstance(failure.original_exception, psycopg.errors.ReadOnlySqlTransaction):
        failure.is_disconnect = True


class _TextDumper(Dumper):
    def dump(self, obj: str) -> bytes:
        return escape(obj).encode()


class _TextLoader(Loader):
    def load(self, data: Buffer) -> str:
        return unescape(str(data, "utf-8"))
