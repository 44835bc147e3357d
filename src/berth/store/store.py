"""The store's queries. Writes run on one thread and reads on another, so neither waits for the other's disk."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, count, filterfalse
from typing import Any, NamedTuple, TypeVar

import msgspec
from sqlalchemy import Connection, Engine, Executable, Select, bindparam, func, select, text, tuple_
from sqlalchemy.exc import DBAPIError

from berth.core.records.objects import Row, Stored
from berth.kinds.catalog import any_row
from berth.model.api.status import Event
from berth.model.errors import Unavailable
from berth.model.names import Key, Kind
from berth.store import json_rows
from berth.store.batch import Batch
from berth.store.database import cause_of, commit_synchronously, keep_spare_pages
from berth.store.leadership import Term
from berth.store.schema import HAS_FAILED, events, objects, records, shared_keys, tokens

T = TypeVar("T")

NAMES_PER_QUERY = 500
COMMITS_PER_UPKEEP = 500
ROWS_PER_SCAN = 1000
"""Other reads, such as a wake's, wait while one query looks through so many."""

_ABOVE_ANY_NAME = "~"

decode_row = msgspec.json.Decoder(any_row()).decode
_decode_event = msgspec.json.Decoder(Event).decode

_BY_NAME = select(objects.c.body).where(
    objects.c.kind == bindparam("kind"),
    objects.c.namespace == bindparam("namespace"),
    objects.c.name.in_(bindparam("names", expanding=True)),
)
_BY_NAME_IN_ARRAY = (
    "SELECT body FROM objects WHERE kind = %s AND namespace = %s "
    f"AND name = ANY(ARRAY(SELECT given->>0 FROM {json_rows.SOURCE}))"
)


class Scan(NamedTuple):
    """Objects of one namespace, by their names and by texts in their stored JSON. Letter case may be ignored."""

    kind: Kind
    namespace: str
    lowest: str = ""
    highest: str | None = None
    descending: bool = False
    containing: tuple[str, ...] = ()
    lacking: tuple[str, ...] = ()


class Store:
    def __init__(self, engine: Engine, term: Term | None = None) -> None:
        """With a term it works only for as long as that lasts, and the engine remains the caller's."""
        self.term, self.engine = term, engine
        """A long read uses the engine directly, so as to hold up neither thread."""
        self._commits = count(1)
        self._wanted: dict[asyncio.Future[dict[Key, Stored]], list[Key]] = {}
        self._looking: asyncio.Task[None] | None = None
        self._writer = ThreadPoolExecutor(1, "store-writer")
        self._reader = ThreadPoolExecutor(1, "store-reader")

    def close(self) -> None:
        # A term's last query may hang on a database that is gone. Its epoch keeps it from doing harm.
        self._writer.shutdown(wait=self.term is None)
        self._reader.shutdown(wait=self.term is None)
        if self.term:
            self.term.end()
        else:
            self.engine.dispose()

    async def commit(self, batch: Batch) -> None:
        """All of it is on disk when this returns, and none of it if this raises, unless the error says otherwise."""
        await self._run(self._writer, batch.write)
        if next(self._commits) % COMMITS_PER_UPKEEP == 0:
            self._writer.submit(keep_spare_pages, self.engine)

    async def live_rows(self) -> list[Row]:
        """Everything that a starting server keeps in memory."""
        live = select(objects.c.body).where(objects.c.live)
        return await self._bodies(live.union_all(select(records.c.body)), decode_row)

    async def objects(self, keys: Iterable[Key]) -> list[Stored]:
        """Callers that come while one query is under way share the next, so none gets an answer older than its call."""
        answer: asyncio.Future[dict[Key, Stored]] = asyncio.Future()
        keys = self._wanted[answer] = list(dict.fromkeys(keys))
        if not self._looking or self._looking.done():
            self._looking = asyncio.create_task(self._look_up())
        found = await answer
        return [found[key] for key in keys if key in found]

    async def _look_up(self) -> None:
        while wanted := self._wanted:
            self._wanted, keys = {}, dict.fromkeys(chain.from_iterable(wanted.values()))
            try:
                bodies = await self._run(self._reader, partial(_bodies_of, keys))
                found = {record.key: record for record in map(decode_row, bodies)}
            except Exception as error:
                for answer in filterfalse(asyncio.Future.cancelled, wanted):
                    answer.set_exception(error)
            else:
                for answer in filterfalse(asyncio.Future.cancelled, wanted):
                    answer.set_result(found)

    async def page(self, kind: Kind, namespace: str | None, after: Key | None, limit: int) -> list[Stored]:
        """Objects in order of namespace and name. It costs the same at any depth, and at any size of the table."""
        query = _in_order(kind, namespace, after).with_only_columns(objects.c.body)
        return await self._bodies(query.limit(limit), decode_row)

    async def search(
        self,
        kind: Kind,
        namespace: str | None,
        after: Key | None,
        limit: int,
        *,
        prefix: str = "",
        failed: bool = False,
    ) -> list[Key]:
        """As `page`, for the names that begin so. It reads an index, and none of the objects that it passes over."""
        query = _in_order(kind, namespace, after)
        if failed:
            query = query.where(HAS_FAILED)
        if prefix:
            query = query.where(objects.c.name >= prefix, objects.c.name < prefix + _ABOVE_ANY_NAME)
            if namespace is None:  # Names are in order only within a namespace.
                query = query.where(objects.c.namespace.in_(_namespaces_of(kind)))
        rows = await self._run(self._reader, lambda connection: connection.execute(query.limit(limit)).all())
        return [Key(kind, row.namespace, row.name) for row in rows]

    async def scan(self, wanted: Scan, after: str | None, limit: int) -> tuple[list[Key], str | None]:
        """The next that match, of those that one query looks through, and the name to go on after if there are more."""
        name, body = objects.c.name, objects.c.body
        rest = select(name).where(objects.c.kind == wanted.kind, objects.c.namespace == wanted.namespace)
        rest = rest.where(name >= wanted.lowest, name <= (wanted.highest or _ABOVE_ANY_NAME))
        rest = rest.order_by(name.desc() if wanted.descending else name)
        if after is not None:
            rest = rest.where(name < after if wanted.descending else name > after)
        has = [body.contains(text, autoescape=True) for text in wanted.containing]
        has += [~body.contains(text, autoescape=True) for text in wanted.lacking]

        def look(connection: Connection) -> tuple[list[Key], str | None]:
            matches = rest.where(*has).limit(limit)
            if last := connection.scalar(rest.offset(ROWS_PER_SCAN - 1).limit(1)):
                matches = matches.where(name >= last if wanted.descending else name <= last)
            names = connection.scalars(matches).all()
            keys = [Key(wanted.kind, wanted.namespace, each) for each in names]
            return keys, names[-1] if len(names) == limit else last

        return await self._run(self._reader, look)

    async def count_failed(self, kind: Kind, namespace: str | None) -> int:
        query = _in_order(kind, namespace, None).where(HAS_FAILED).with_only_columns(func.count()).order_by(None)
        return await self._run(self._reader, lambda connection: connection.scalar(query) or 0)

    async def namespaces(self, kind: Kind, limit: int) -> list[str]:
        """The first so many that have an object of this kind."""
        return await self._bodies(_namespaces_of(kind).limit(limit), str)

    async def due(self, now: float, limit: int) -> list[Key]:
        """Dormant objects whose time has come."""
        query = select(objects.c.kind, objects.c.namespace, objects.c.name).where(objects.c.due_at <= now).limit(limit)
        rows = await self._run(self._reader, lambda connection: connection.execute(query).all())
        return [Key(Kind(kind), namespace, name) for kind, namespace, name in rows]

    async def events(
        self, after: int | None, limit: int, namespaces: Iterable[str] | None, kind: str | None, name: str | None
    ) -> list[Event]:
        """The first so many after a sequence number or, without one, the latest. Oldest first either way."""
        query = select(events.c.body)
        if namespaces is not None:
            query = query.where(events.c.namespace.in_(namespaces))
        query = query.where(events.c.kind == kind) if kind else query
        query = query.where(events.c.name == name) if name else query
        if after is not None:
            query = query.where(events.c.seq > after)
            return await self._bodies(query.order_by(events.c.seq).limit(limit), _decode_event)
        return (await self._bodies(query.order_by(events.c.seq.desc()).limit(limit), _decode_event))[::-1]

    async def last_event_seq(self) -> int:
        return await self._run(self._reader, lambda connection: connection.scalar(select(func.max(events.c.seq))) or 0)

    async def tokens(self, decode: Callable[[str], T]) -> list[T]:
        return await self._bodies(select(tokens.c.body), decode)

    async def token(self, token_id: str, decode: Callable[[str], T]) -> T | None:
        return next(iter(await self._bodies(select(tokens.c.body).where(tokens.c.id == token_id), decode)), None)

    async def shared(self, prefix: str = "") -> dict[str, str]:
        """What servers have agreed on, or are asking of each other, by the names that begin so."""
        query = select(shared_keys).where(shared_keys.c.id.startswith(prefix))
        return {row.id: row.body for row in await self._run(self._reader, lambda it: it.execute(query).all())}

    async def offer_shared(self, name: str, offer: str) -> str:
        """The offer that stands, which is the first."""
        insert = text(
            "INSERT INTO shared_keys VALUES (:name, :offer) ON CONFLICT (id) DO UPDATE SET id = :name RETURNING body"
        )
        return await self._run(self._writer, lambda it: str(it.scalar(insert, {"name": name, "offer": offer})))

    async def set_shared(self, name: str, body: str | None) -> None:
        batch = Batch()
        if body is None:
            batch.delete(shared_keys, name)
        else:
            batch.put(shared_keys, name, body)
        await self.commit(batch)

    async def scrub_shared(self, name: str, replacement: str | None) -> None:
        """As `set_shared`, but the table gets a new file, since PostgreSQL leaves old versions of a row in the old."""

        def rewrite(connection: Connection) -> None:
            connection.exec_driver_sql("LOCK TABLE shared_keys")
            rows = {row.id: row.body for row in connection.execute(select(shared_keys))} | {name: replacement}
            connection.exec_driver_sql("TRUNCATE shared_keys")
            for each, body in rows.items():
                if body is not None:
                    connection.execute(shared_keys.insert().values(id=each, body=body))

        await self._run(self._writer, rewrite)

    async def _bodies(self, query: Executable, decode: Callable[[str], T]) -> list[T]:
        bodies = await self._run(self._reader, lambda connection: connection.scalars(query).all())
        return [decode(body) for body in bodies]

    async def _run(self, thread: ThreadPoolExecutor, work: Callable[[Connection], T]) -> T:
        if self.term:
            self.term.require()
        writing = thread is self._writer
        return await asyncio.get_running_loop().run_in_executor(thread, self._transact, work, writing)

    def _transact(self, work: Callable[[Connection], T], writing: bool, retries: int = 1) -> T:
        committing = False
        try:
            with self.engine.begin() as connection:
                if writing and self.term:
                    self.term.fence(connection)
                elif writing:
                    commit_synchronously(connection)
                result = work(connection)
                committing = writing
        except DBAPIError as error:
            failure = f"The store failed: {cause_of(error)}."
            if committing and self.engine.dialect.name != "sqlite":
                # It may even commit later. Only a new epoch, which waits for it, can read what became of it.
                if self.term:
                    self.term.end()
                raise Unavailable(f"{failure} The change may have been made. Look before you repeat it.") from error
            if error.connection_invalidated and retries:  # The database has restarted, or failed over.
                return self._transact(work, writing, retries - 1)
            # A read may follow its request's write, so it cannot say that there was none.
            raise Unavailable(f"{failure} {'Nothing was changed' if writing else 'Try again'}.") from error
        if self.term and not writing:
            self.term.require()
        return result


def _bodies_of(keys: Iterable[Key], connection: Connection) -> list[str]:
    names = defaultdict(list)
    for key in keys:
        names[key.kind, key.namespace].append(key.name)
    bodies: list[str] = []
    for (kind, namespace), wanted in names.items():
        if connection.dialect.name == "sqlite":
            for start in range(0, len(wanted), NAMES_PER_QUERY):
                some = wanted[start : start + NAMES_PER_QUERY]
                bodies += connection.scalars(_BY_NAME, {"kind": kind, "namespace": namespace, "names": some}).all()
        else:
            for array in json_rows.arrays([(name,) for name in wanted]):
                bodies += connection.exec_driver_sql(_BY_NAME_IN_ARRAY, (str(kind), namespace, array)).scalars().all()
    return bodies


def _in_order(kind: Kind, namespace: str | None, after: Key | None) -> Select[Any]:
    query = select(objects.c.namespace, objects.c.name).where(objects.c.kind == kind)
    if namespace is not None:
        query = query.where(objects.c.namespace == namespace)
        query = query.where(objects.c.name > after.name) if after else query
    elif after:
        query = query.where(tuple_(objects.c.namespace, objects.c.name) > (after.namespace, after.name))
    return query.order_by(objects.c.namespace, objects.c.name)


def _namespaces_of(kind: Kind) -> Select[Any]:
    """It hops along the index from each to the next. DISTINCT would read every object's entry."""
    each = objects.alias()
    lowest = select(func.min(each.c.namespace).label("namespace")).where(each.c.kind == kind)
    found = lowest.cte(recursive=True)
    following = lowest.where(each.c.namespace > found.c.namespace).scalar_subquery()
    found = found.union_all(select(following).where(found.c.namespace.is_not(None)))
    return select(found.c.namespace).where(found.c.namespace.is_not(None))
