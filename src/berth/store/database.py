"""Opening the database: durability settings, room to write on a full disk, and migrations."""

import os
import re
import shutil
import sqlite3
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from sqlalchemy import URL, Connection, Engine, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError

from berth.model.errors import BerthError, Invalid, Unavailable

HEAD = "0002"
"""The newest migration. Knowing it here spares most starts the import of Alembic."""

WAL_RESERVE_BYTES = 8 * 2**20
SPARE_BYTES = 4 * 2**20

SYNCHRONOUS = (
    "set_config('synchronous_commit', CASE current_setting('synchronous_commit') "
    "WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, true)"
)
"""Each write to PostgreSQL evaluates this. Otherwise a crash or a fail-over could lose it after it was acknowledged."""

_MIGRATION_LOCK = int.from_bytes(b"berth")


def open_database(where: str | Path) -> Engine:
    """A `postgresql://` URL or the path of a SQLite file, migrated to today's schema."""
    return _open_postgres(str(where)) if is_url(where) else open_sqlite(Path(where))


def is_url(where: str | Path) -> bool:
    # A URL that has been through `Path` has lost a slash. It is then refused, and not taken for a file's name.
    # So are libpq's keywords, which would put a password into one.
    marked = any(mark in str(where) for mark in ("://", "dbname=", "password="))
    return marked or str(where).startswith(("postgres:", "postgresql:"))


def describe(where: str | Path) -> str:
    """For messages: without a password, wherever in the URL that was."""
    if not is_url(where):
        return str(where)
    url = _parse(str(where))
    hosts = url.host or ",".join(url.normalized_query.get("host", ()))
    shown = URL.create("postgresql", url.username, None, None if "/" in hosts else hosts, url.port, url.database)
    return shown.render_as_string()


def commit_synchronously(connection: Connection) -> None:
    """For this transaction, whatever the database's default."""
    if connection.dialect.name != "sqlite":
        connection.exec_driver_sql(f"SELECT {SYNCHRONOUS}")


def cause_of(error: DBAPIError) -> str:
    """The driver's first line. Later ones may quote a row."""
    return str(error.orig).strip().partition("\n")[0].rstrip(".")


def _parse(given: str) -> URL:
    with suppress(ArgumentError, ValueError):
        url = _with_hosts_in_query(given)
        # A second @, or one in the query, may be in the password, part of which would then be shown as the host.
        start, _, query = given.partition("?")
        is_plain = start.count("@") <= 1 and not (url.password is not None and "@" in query)
        if url.drivername in ("postgres", "postgresql") and is_plain:
            return url
    raise Invalid(
        "The database's URL cannot be read. Write postgresql://USER:PASSWORD@HOST:PORT/NAME, "
        "with any of @:/? in the password percent-encoded."
    )


def _with_hosts_in_query(given: str) -> URL:
    """libpq takes a list of hosts where a URL has one, and SQLAlchemy takes that only as parameters."""
    if not (listed := re.fullmatch(r"(\w+://(?:[^@/?]*@)?)([^@/?]*,[^@/?]*)([/?].*)?", given)):
        return make_url(given)
    places = [urlsplit(f"//{each}") for each in listed[2].split(",")]
    hosts, ports = ",".join(each.hostname or "" for each in places), ",".join(str(each.port or "") for each in places)
    return make_url(listed[1] + (listed[3] or "")).update_query_dict({"host": hosts, "port": ports})


def _open_postgres(given: str) -> Engine:
    url, name = _parse(given), describe(given)
    try:
        from berth.store import postgres
    except ImportError:
        raise BerthError("PostgreSQL needs an extra. Run `pip install 'berth-orchestrator[postgres]'`.") from None
    engine = postgres.engine_for(url)
    try:
        with engine.begin() as connection:
            # Servers may start together on an empty database, and one that is stopped must not keep the lock.
            connection.execute(text("SET LOCAL idle_in_transaction_session_timeout = '30s'"))
            connection.execute(text(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"))
            commit_synchronously(connection)
            _migrate(connection, name)
    except BaseException as error:
        engine.dispose()
        if isinstance(error, DBAPIError):
            raise Unavailable(f"Cannot open the database {name}: {cause_of(error)}.") from None
        raise
    return engine


def open_sqlite(path: Path) -> Engine:
    if not path.exists():
        path.touch(mode=0o600)
    engine = create_engine(URL.create("sqlite", database=str(path)), hide_parameters=True)
    event.listen(engine, "connect", _configure)
    event.listen(engine, "begin", _begin)
    try:
        with engine.begin() as connection:
            _migrate(connection, str(path))
    except (DBAPIError, sqlite3.Error) as error:
        engine.dispose()
        raise BerthError(f"Cannot open the database {path}: {getattr(error, 'orig', error)}.") from error
    _reserve_wal(path)
    keep_spare_pages(engine)
    return engine


def _configure(connection: sqlite3.Connection, _: object) -> None:
    # Left to itself, the driver begins no transaction for a schema change, and a crash could leave half of one.
    connection.isolation_level = None
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")


def _begin(connection: Connection) -> None:
    connection.exec_driver_sql("BEGIN")


def _reserve_wal(path: Path) -> None:
    """Give the log its disk blocks now, so that a full disk can still be reported, and deletes be recorded.

    SQLite ignores a log's unwritten tail, and holds no lock on this file that closing it here could drop.
    """
    with suppress(OSError), Path(f"{path}-wal").open("r+b") as log:
        os.posix_fallocate(log.fileno(), 0, WAL_RESERVE_BYTES)


def keep_spare_pages(engine: Engine) -> None:
    """Keep free pages in the file. On a full disk the log can then still be emptied into it, and so be used again."""
    if engine.dialect.name != "sqlite":
        return
    with suppress(DBAPIError), engine.begin() as connection:
        pages, page_bytes = (connection.scalar(text(f"PRAGMA {name}")) for name in ("freelist_count", "page_size"))
        if pages * page_bytes < SPARE_BYTES // 2 and shutil.disk_usage(str(engine.url.database)).free > 4 * SPARE_BYTES:
            connection.execute(text(f"CREATE TABLE spare AS SELECT zeroblob({SPARE_BYTES})"))
            connection.execute(text("DROP TABLE spare"))


def _migrate(connection: Connection, name: str) -> None:
    current = None
    if inspect(connection).has_table("alembic_version"):
        current = connection.scalar(text("SELECT version_num FROM alembic_version"))
    if current == HEAD:
        return
    if current and current > HEAD:
        raise BerthError(
            f"The database {name} has format {current}, from a newer Berth; this one reads up to {HEAD}. Upgrade Berth."
        )
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", "berth.store:migrations")
    command.upgrade(settings, "head")
