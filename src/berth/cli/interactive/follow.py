"""Follows one job until it ends: its output goes to stdout, and the reasons why it waits to stderr."""

import threading
from concurrent.futures import Future, wait
from contextlib import suppress

from berth.cli.render.columns import queue_condition, reference
from berth.cli.render.output import note, print_error, print_log
from berth.client import Json, connect
from berth.client.watch import RETRY_PAUSE_S, ObjectWatcher
from berth.model.api.status import Reason, State
from berth.model.errors import NotFound, Unavailable
from berth.model.link.calls import MAX_FOLLOWED_SLOTS
from berth.model.names import Key


def follow_job(key: Key, members: int) -> int:
    """Returns the job's exit code. It outlasts a restart of the server, as a watch does."""
    ending: Future[Json] = Future()
    threading.Thread(target=_watch, args=(key, ending), daemon=True).start()
    index = None if members <= MAX_FOLLOWED_SLOTS else 0
    if index is not None:
        note(f"Of {members:,} members, only the first is shown. `berth logs --index N` shows another.")
    try:
        _print_logs(key, index, tail=None)
    except Unavailable:
        note("The connection to the server broke. The job goes on, but what it writes meanwhile is not shown.")
        while not wait([ending], RETRY_PAUSE_S).done:
            with suppress(Unavailable):
                _print_logs(key, index, tail=0)
    return _exit_code(key, ending.result())


def _print_logs(key: Key, index: int | None, tail: int | None) -> None:
    with connect() as client:
        print_log(client.logs(key.kind, key.name, namespace=key.namespace, follow=True, index=index, tail=tail))


def _watch(key: Key, ending: Future[Json]) -> None:
    try:
        ending.set_result(_final_status(key))
    except Exception as error:
        ending.set_exception(error)


def _final_status(key: Key) -> Json:
    reported = None
    for batch in ObjectWatcher(connect, key.kind, namespace=key.namespace, name=key.name):
        for job in batch:
            if job.get("deleted"):
                raise NotFound(f"{key} was deleted before it ended. `berth events` shows by whom.")
            status: Json = job["status"]
            if status["state"] in (State.SUCCEEDED, State.FAILED):
                return status
            if status["state"] in (State.PENDING, State.SUSPENDED, State.UNKNOWN) and queue_condition(job) != reported:
                reported = queue_condition(job)
                note(f"{reference(key.kind, key.name)} is {reported}")
            elif status["state"] == State.RUNNING and reported:
                reported = None
                note(f"{reference(key.kind, key.name)} is Running")
    raise AssertionError("A watcher ends only by raising.")


def _exit_code(key: Key, status: Json) -> int:
    if status["state"] == State.SUCCEEDED:
        return 0
    # A program that exits by itself has had its say, and the message would only repeat its last lines.
    if status["reason"] != Reason.EXITED:
        print_error(f"{key} is Failed ({status['reason']}): {status['message']}")
    code: int = status["exitCode"] or 1
    return code if code > 0 else 128 - code
