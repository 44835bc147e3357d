"""The soak's actor with SQLite on a volume. It runs inside a task, so it uses the standard library alone.

Its one connection caches pages, so it would corrupt the database if old memory ever met newer files.
"""

import errno
import json
import os
import sqlite3
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Lock

FOLDER = Path(os.environ["FOLDER"])
FILLER = FOLDER / "filler"
SET_UP = f"""
pragma journal_mode = {os.environ["JOURNAL"]};
pragma synchronous = extra;
pragma wal_autocheckpoint = 20;
create table if not exists entries (number integer primary key, digest text unique);
create table if not exists total (one integer primary key, entries integer, padding blob);
insert or ignore into total values (1, 0, '');
"""


def write(number, digest, padding_bytes):
    with database:
        database.execute("insert into entries values (?, ?)", (number, digest))
        database.execute("update total set entries = entries + 1, padding = randomblob(?)", (padding_bytes,))
        return database.execute("select entries from total").fetchall()[0][0]


def read():
    ((total,),) = database.execute("select entries from total")
    return [total, database.execute("select * from entries").fetchall()]


def check():
    """On a connection of its own, which has nothing cached."""
    afresh = sqlite3.connect(FOLDER / "db")
    try:
        return [problem for (problem,) in afresh.execute("pragma integrity_check") if problem != "ok"]
    finally:
        afresh.close()


def fill():
    with FILLER.open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 18))
        except OSError as error:
            return errno.errorcode[error.errno]


def make_room():
    FILLER.unlink(missing_ok=True)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        arguments = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with lock:
            try:
                status, answer = 200, globals()[self.path[1:]](*arguments)
            except sqlite3.Error as error:
                status, answer = 500, error.sqlite_errorname
        self.send_response(status)
        self.send_header("Content-Length", str(len(body := json.dumps(answer).encode())))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


make_room()
lock, database = Lock(), sqlite3.connect(FOLDER / "db", check_same_thread=False)
database.executescript(SET_UP)
ThreadingHTTPServer((os.environ["BIND"], int(os.environ["PORT"])), Handler).serve_forever()
