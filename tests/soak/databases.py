"""Users of real databases on volumes: PostgreSQL as a service, and SQLite in actors.

Each writes numbered entries, and remembers which were acknowledged. An entry and the total change in one transaction.
"""

import errno
import json
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import datetime
from hashlib import sha256
from itertools import count
from pathlib import Path

import psycopg
from psycopg import errors

from tests.e2e.harness import manifests
from tests.e2e.harness.actors import fetch
from tests.e2e.harness.waiting import PATIENCE_S
from tests.servers import program
from tests.soak.actors import IDLE
from tests.soak.users import RECOVERY, SETBACKS, User, at_work, patiently

LARGE_WRITE_BYTES = 2 << 20


def users(fleet, chance):
    return [Postgres(fleet, chance), Sqlite(fleet, chance, "gvisor", "wal"), Sqlite(fleet, chance, "process", "delete")]


def rebuild_from_copies(fleet, databases):
    """Have the volumes copied while they are written to, lose their nodes, and go on from those copies."""
    began = time.time()
    with at_work([Steady(each) for each in databases]):
        patiently(lambda: all(each.ledger.written_at > began for each in databases))
        asked_at = time.time()
        with closing(
            fleet.client.backup(snapshots=False)
        ) as chunks:  # It has every volume copied, before its minute is up.
            next(chunks)
        patiently(lambda: all(each.ledger.written_at > each.copied_at() > asked_at for each in databases))
    with ExitStack() as cuts:
        for node in {each.volume()["node"] for each in databases}:
            cuts.enter_context(fleet.network[node].cut_off())
        for each in databases:
            each.recover()
    fleet.wait_until_whole()
    for each in databases:
        each.verify()
    print(f"The databases were rebuilt from their copies, and held. That took {time.time() - began:.1f} s.")


def digest(number):
    return sha256(b"%d" % number).hexdigest()


class Ledger:
    """What a database must hold, from all that its one user has been told."""

    def __init__(self):
        self.asked = self.written_at = 0
        self._kept_since = {}

    def next_number(self):
        self.asked += 1
        return self.asked

    def acknowledge(self, number, total):
        """`total` is how many entries the database had, with this one."""
        self._kept_since[number] = self.written_at = time.time()
        assert total >= len(self._kept_since), f"{len(self._kept_since)} writes were acknowledged, and it has {total}"

    def observe(self, total, entries):
        """What has once been read must stay, even if its acknowledgement was lost."""
        missing = sorted(self._kept_since.keys() - entries.keys())
        assert not missing, f"{len(missing)} acknowledged writes are missing, from {missing[0]} to {missing[-1]}"
        wrong = [number for number, text in entries.items() if number > self.asked or text != digest(number)]
        assert not wrong, f"these entries were never written so: {wrong}"
        assert total == len(entries), f"half of a transaction is lost: {len(entries)} entries have a total of {total}"
        self._kept_since = dict.fromkeys(entries, time.time()) | self._kept_since

    def go_back_to(self, copied_at):
        """Returns how many writes the copy must have."""
        self._kept_since = {number: at for number, at in self._kept_since.items() if at < copied_at}
        return len(self._kept_since)


class Steady(User):
    """Writes to a database, and does nothing else."""

    pause_s = 0.05

    def __init__(self, database):
        super().__init__(database.fleet, database.chance)
        self.act = database.write


class DatabaseUser(User):
    """Its database's calls raise `OSError` for what a storm explains. A sign of corruption fails the soak."""

    pause_s = 0.1

    def __init__(self, fleet, chance, name):
        super().__init__(fleet, chance)
        self.name, self.ledger = name, Ledger()
        self._turns = count()

    def act(self):
        """The rare actions begin early, so that a short storm has them."""
        turn = next(self._turns) % 300
        {5: self.write_on_a_full_volume, 60: self.interrupt}.get(turn, self.write)()

    def write(self, padding_bytes=1):
        number = self.ledger.next_number()
        with self._named():
            self.ledger.acknowledge(number, self._insert(number, padding_bytes))
        self.tally["database writes"] += 1

    def write_on_a_full_volume(self):
        self._fill()
        self.tally["volumes filled"] += 1
        try:
            for padding_bytes in (1, LARGE_WRITE_BYTES, 1, LARGE_WRITE_BYTES, 1):
                try:
                    self.write(padding_bytes)
                except OSError as error:
                    self.tally["writes refused for space"] += error.errno == errno.ENOSPC
        finally:
            with suppress(*SETBACKS):
                self._make_room()

    def verify(self):
        patiently(lambda: self._mend() or self._make_room() or self.write() or True)
        with self._named():
            self.ledger.observe(*patiently(self._read))
            (problems,) = patiently(lambda: [self._check()])
            assert not problems, problems
        self.tally["integrity checks"] += 1

    def copied_at(self):
        moment = self.volume()["copiedAt"]
        return datetime.fromisoformat(moment).timestamp() if moment else 0

    def recover(self):
        """It is refused until its node counts as lost."""
        patiently(lambda: self.client.recover_volume(self.volume()["name"]))
        self.tally["writes found in a copy"] += self.ledger.go_back_to(self.copied_at())

    def volume(self):
        (volume,) = self.fleet.status(self.kind, self.name)["volumes"]
        return volume

    def _mend(self):
        """What its operator would do before using it."""

    @contextmanager
    def _named(self):
        try:
            yield
        except AssertionError as error:
            error.add_note(f"It is the database {self.name}, at {time.strftime('%X')}.")
            raise


class Postgres(DatabaseUser):
    """In a sandbox, behind every router's `tcpPort`."""

    kind = "service"
    PORT = 5432
    SETTINGS = ("shared_buffers=4MB", "max_connections=20", "min_wal_size=2MB", "max_wal_size=8MB", "timezone=0")
    START = """
    PATH=$PROGRAMS:$PATH; cd /data; rm -f filler
    if [ ! -e db ]; then
        rm -rf new
        TZ=UTC initdb --no-locale -E UTF8 --data-checksums --wal-segsize=1 --auth=trust --username=postgres new
        echo host all all all trust >>new/pg_hba.conf
        sync new/pg_hba.conf; mv new db; sync .
    fi
    exec postgres -D db -h 0.0.0.0 -p "$PORT" -k '' "$@"
    """
    SET_UP = """
    create extension if not exists amcheck;
    create table if not exists entries (number bigint primary key, digest text unique);
    create table if not exists total (one int primary key, entries bigint, padding bytea);
    insert into total values (1, 0, '') on conflict do nothing
    """

    def __init__(self, fleet, chance):
        super().__init__(fleet, chance, "postgres")
        self._editions, self._connection, self._is_set_up = count(), None, False
        fleet.clean_ups.callback(lambda: self._connection and self._connection.close())
        self.interrupt()

    def interrupt(self):
        """An update, which must find the data where it is."""
        task = {
            "runtime": "gvisor",
            "user": "nobody",
            "command": ["sh", "-ec", self.START, "start", *(f"--{each}" for each in self.SETTINGS)],
            "env": {"PROGRAMS": str(Path(program("postgres")).parent), "EDITION": str(next(self._editions))},
            "volumes": [{"path": "/data", "size": "96Mi"}],
            "stopGrace": "2s",
        }
        spec = {"task": task, "tcpPort": self.PORT, "update": self.chance.choice(["rolling", "replace"])}
        self.fleet.apply(
            manifests.document("Service", self.name, spec | {"recovery": RECOVERY | {"startTimeout": "2m"}})
        )

    def recover(self):
        """The kept connection leads to the old server, which answers until its node has returned and stopped it."""
        super().recover()
        if self._connection:
            self._connection.close()

    def _address(self):
        host, _ = self.chance.choice(self.fleet.routers)
        return f"host={host} port={self.PORT} user=postgres sslmode=disable gssencmode=disable connect_timeout=10"

    @contextmanager
    def _transaction(self):
        """The connection is kept until it breaks, as a real client's would be."""
        try:
            if self._connection is None or self._connection.closed:
                self._connection = psycopg.connect(self._address(), autocommit=True)
            with self._connection.transaction():
                yield self._connection
        except errors.DiskFull as error:
            raise OSError(errno.ENOSPC, str(error)) from error
        except (psycopg.OperationalError, errors.ExternalRoutineException) as error:  # The latter: `cat` was killed.
            raise ConnectionError(str(error)) from error

    def _insert(self, number, padding_bytes):
        with self._transaction() as connection:
            if not self._is_set_up:  # Only once, so that an empty database is never taken for a new one.
                connection.execute(self.SET_UP)
            connection.execute("insert into entries values (%s, %s)", [number, digest(number)])
            change = "update total set entries = entries + 1, padding = %b returning entries"
            (total,) = connection.execute(change, [self.chance.randbytes(padding_bytes)]).fetchone()
        self._is_set_up = True
        return total

    def _read(self):
        with self._transaction() as connection:
            (total,) = connection.execute("select entries from total for update").fetchone()
            return total, dict(connection.execute("select * from entries"))

    def _check(self):
        """Every table and index of the database, with the catalogue's."""
        command = [program("pg_amcheck"), "--heapallindexed", "--parent-check", f"{self._address()} dbname=postgres"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
        if result.returncode == 1 and "connection" in result.stderr:
            raise ConnectionError(result.stderr)
        return result.stdout + result.stderr if result.returncode else ""

    def _fill(self):
        with self._transaction() as connection:
            connection.execute("copy (select where false) to program 'cat /dev/zero 2>&1 >../filler | grep -q space'")

    def _make_room(self):
        with self._transaction() as connection:
            connection.execute("copy (select where false) to program 'rm -f ../filler'")


class Sqlite(DatabaseUser):
    kind = "actor"
    PROGRAM = Path(__file__).with_name("sqlite_program.py").read_text()

    def __init__(self, fleet, chance, runtime, journal):
        super().__init__(fleet, chance, f"sqlite-{runtime}")
        folder, address = ("/data", "0.0.0.0") if runtime == "gvisor" else ("data", "127.0.0.1")
        task = {
            "files": {"program.py": self.PROGRAM},
            "env": {"FOLDER": folder, "JOURNAL": journal, "BIND": address},
            "volumes": [{"path": folder, "size": "32Mi"}],
            "ready": {"tcp": True},
            "stopGrace": "2s",
        }
        spec = {"access": "public", "recovery": RECOVERY, "saveEvery": "2s", "warm": 0}
        fleet.apply(manifests.template(runtime, self.name, idle=IDLE, spec=spec, **task))
        fleet.apply(manifests.actor(self.name, self.name))

    def interrupt(self):
        self._mend()
        self.client.suspend(self.name, timeout_s=20)

    def _mend(self):
        if self.fleet.status("actor", self.name)["state"] == "Crashed":
            self.client.resume(self.name, timeout_s=20)
            self.tally["crashes mended"] += 1

    def _call(self, function, *arguments):
        router, host = self.chance.choice(self.fleet.routers), {"Host": f"{self.name}.default.localhost"}
        reply = fetch(router, "POST", f"/{function}", json.dumps(arguments), host)
        if reply.status in (502, 503):
            raise ConnectionError(reply.json["message"])
        if reply.status == 500 and reply.json.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")):
            raise OSError(errno.ENOSPC if reply.json == "SQLITE_FULL" else errno.EIO, reply.json)
        assert reply.status == 200, reply
        return reply.json

    def _insert(self, number, padding_bytes):
        return self._call("write", number, digest(number), padding_bytes)

    def _read(self):
        total, entries = self._call("read")
        return total, dict(entries)

    def _check(self):
        return self._call("check")

    def _fill(self):
        assert self._call("fill") == "ENOSPC"

    def _make_room(self):
        self._call("make_room")
