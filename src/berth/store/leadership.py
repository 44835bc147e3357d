"""Which of several servers leads: one row in PostgreSQL, with an epoch and a lease by the database's clock.

Two things keep a former leader harmless. Each of its writes locks the row at its own epoch, so the write either
commits before the next epoch begins or not at all. And it counts its lease from before it asked for it, so by its
own clock its term is over before the database lets another begin.

`epoch` is unique so that PostgreSQL takes it for a key: a write's FOR KEY SHARE then holds up a take-over, and
never a renewal. Everything else here is one statement to a transaction, so a stopped server holds no lock.
"""

from typing import Any, NamedTuple

from msgspec import Struct
from sqlalchemy import Connection, CursorResult, Engine, text
from sqlalchemy.exc import DBAPIError

from berth.model.errors import Unavailable
from berth.store.database import SYNCHRONOUS
from berth.system.clock import uptime

LEASE_S = 3.0
LEASE_SHARE = 0.9
"""A leader acts on this much of its lease, in case its clock runs slower than the database's."""
LOCK_TIMEOUT_MS = 300
FORGET_SERVERS_AFTER_S = 3600

TERM_OVER = (
    "This server has lost its database, or has stopped being the leader. Running tasks are not affected. "
    "A change that was under way may have been made. See `berth status`, and try again."
)

_NOW = "extract(epoch FROM clock_timestamp())"
_LOCK_NOT_AVAILABLE = "55P03"
_FENCE = (
    f"SELECT set_config('idle_in_transaction_session_timeout', '{LEASE_S * 1000:.0f}', true), "
    f"set_config('application_name', 'berth epoch ' || epoch, true), {SYNCHRONOUS} "
    "FROM leader WHERE epoch = %s FOR KEY SHARE"
)


class Term(Struct, eq=False):
    """One server's time as the leader. Once over, it stays so."""

    epoch: int
    until: float
    _ended: bool = False

    @property
    def over(self) -> bool:
        if uptime() >= self.until:
            self._ended = True
        return self._ended

    def end(self) -> None:
        self._ended = True

    def require(self) -> None:
        if self.over:
            raise Unavailable(TERM_OVER)

    def fence(self, connection: Connection) -> None:
        """The first statement of a write transaction."""
        if connection.exec_driver_sql(_FENCE, (self.epoch,)).first() is None:
            self.end()
        self.require()


class Leader(NamedTuple):
    epoch: int
    server: str
    address: str


class Peer(NamedTuple):
    address: str
    unreached_s: float
    """How long it had been, when it last attended, since a node or another server reached it."""


class Candidate:
    """One server's dealings with the row. Each call blocks, and raises the driver's errors."""

    def __init__(self, engine: Engine, server: str, address: str) -> None:
        self._engine = engine.execution_options(isolation_level="AUTOCOMMIT")
        self.server, self.address = server, address

    def leader(self) -> Leader | None:
        row = self._execute(f"SELECT epoch, server, address FROM leader WHERE expires_at > {_NOW}").first()
        return Leader(row.epoch, row.server, row.address) if row else None

    def claim(self) -> Term | None:
        """Begin a term, unless another's lease holds or its last write is still open."""
        asked_at = uptime()
        try:
            epoch = self._execute(
                f"INSERT INTO leader SELECT 'leader', 1, :server, :address, {_NOW} + {LEASE_S} "
                f"WHERE set_config('lock_timeout', '{LOCK_TIMEOUT_MS}', true) IS NOT NULL "
                f"AND {SYNCHRONOUS} IS NOT NULL "
                "ON CONFLICT (id) DO UPDATE SET epoch = leader.epoch + 1, server = excluded.server, "
                f"address = excluded.address, expires_at = excluded.expires_at WHERE leader.expires_at <= {_NOW} "
                "RETURNING epoch"
            ).scalar()
        except DBAPIError as error:
            if getattr(error.orig, "sqlstate", None) != _LOCK_NOT_AVAILABLE:
                raise
            # The idle timeout does not cover a leader that was stopped halfway through sending a statement.
            self._execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity, leader WHERE datname = current_database() "
                f"AND application_name = 'berth epoch ' || epoch AND expires_at <= {_NOW}"
            )
            return None
        return None if epoch is None else Term(epoch, asked_at + LEASE_S * LEASE_SHARE)

    def renew(self, term: Term) -> None:
        asked_at = uptime()
        renewal = (
            f"UPDATE leader SET expires_at = {_NOW} + {LEASE_S} "
            f"WHERE epoch = :epoch AND expires_at > {_NOW} AND {SYNCHRONOUS} IS NOT NULL"
        )
        if not term.over and self._execute(renewal, epoch=term.epoch).rowcount and not term.over:
            term.until = asked_at + LEASE_S * LEASE_SHARE
        else:
            term.end()

    def release(self) -> None:
        """Let the next term begin at once. This server's must be over."""
        self._execute("UPDATE leader SET expires_at = 0 WHERE server = :server")

    def attend(self, unreached_s: float) -> dict[str, Peer]:
        """Be counted, and return each other server that has been of late."""
        self._execute(
            f"WITH gone AS (DELETE FROM servers WHERE seen_at < {_NOW} - {FORGET_SERVERS_AFTER_S} AND id <> :server) "
            f"INSERT INTO servers VALUES (:server, :address, {_NOW}, {_NOW} - CAST(:unreached_s AS float8)) "
            "ON CONFLICT (id) DO UPDATE SET seen_at = excluded.seen_at, reached_at = excluded.reached_at",
            unreached_s=unreached_s,
        )
        rows = self._execute(
            "SELECT id, address, coalesce(seen_at - reached_at, 'Infinity') AS unreached_s FROM servers "
            f"WHERE seen_at > {_NOW} - {LEASE_S} AND address <> :address"
        )
        return {row.id: Peer(row.address, row.unreached_s) for row in rows}

    def replicates_asynchronously(self) -> bool:
        """Whether the database has replicas, and waits for none of them."""
        query = "SELECT current_setting('synchronous_standby_names') = '' AND EXISTS (SELECT FROM pg_stat_replication)"
        return bool(self._execute(query).scalar())

    def leave(self) -> None:
        self.release()
        self._execute("DELETE FROM servers WHERE id = :server")

    def _execute(self, statement: str, **values: object) -> CursorResult[Any]:
        with self._engine.connect() as connection:
            return connection.execute(text(statement), {"server": self.server, "address": self.address, **values})
