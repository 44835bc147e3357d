"""Waits until objects have settled after a change, and reports what happens to each of them meanwhile.

Only the server judges whether an object has settled. Watches merely say which one to check, and one thread does all
the checks, so no state is reported after a later one.
"""

import queue
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from berth.cli.render.columns import condition, display_of, queue_condition, reference
from berth.cli.render.output import echo, echo_lines, note, print_error
from berth.client import Client, Json
from berth.model.errors import BerthError, NotFound, TimedOut, Unavailable
from berth.model.names import DEFAULT_NAMESPACE, Key, Kind
from berth.model.quantities import show_seconds

# Now and then everything is checked: a watch may have broken, and an actor settles when its template does.
_SWEEP_PERIOD_S = 1.0
_SWEEP_PERIOD_PER_OBJECT_S = 0.02
_MAX_WATCHES = 16
_COUNTDOWN = re.compile(r"(?<=Trying again) in \w+")


class _Reporter:
    """Prints the changes of one object, each once."""

    def __init__(self, key: Key) -> None:
        self.summarize = display_of(key.kind).progress
        """Set for the kinds whose progress is reported for each instance."""
        self._subject = reference(key.kind, key.name)
        self._instances: dict[str, Json] = {}
        self._removed: set[str] = set()
        self.progress = ""

    def begin(self, status: Json) -> None:
        self._instances = {instance["attempt"]: instance for instance in status["instances"]}

    def report_instances(self, status: Json) -> None:
        if not self.summarize:
            return
        live = {each["attempt"]: each for each in status["instances"] if each["attempt"] not in self._removed}
        for attempt, instance in self._instances.items():
            if attempt not in live:
                self._removed.add(attempt)
                echo(f"{self._describe(instance)} removed")
        for attempt, instance in live.items():
            if instance["state"] != self._instances.get(attempt, {}).get("state"):
                report = echo if instance["state"] == "Running" else note
                report(f"{self._describe(instance)} is {instance['state']} on {instance['node']}")
        self._instances = live

    def report_progress(self, status: Json) -> None:
        progress = condition(status).rstrip(".")
        if self.summarize and (summary := self.summarize(status)):
            progress += f" [{summary}]"
        if _COUNTDOWN.sub("", progress) != _COUNTDOWN.sub("", self.progress):
            echo_lines(f"{self._subject} is {progress}", err=True)
        self.progress = progress

    def _describe(self, instance: Json) -> str:
        which = f"attempt {instance['attempt']}, generation {instance['generation']}"
        role = f"worker {instance['stage']}/" if instance.get("stage") else "replica "
        return f"{self._subject}: {role}{instance['index']} ({which})"


class Waiter:
    """Make it before the change, so that it knows the instances that the change replaces."""

    def __init__(self, client: Client, keys: Iterable[Key]) -> None:
        self._client = client
        self._pending = {key: _Reporter(key) for key in keys}
        self._changed: queue.SimpleQueue[Key] = queue.SimpleQueue()
        self._failed = False
        for key, reporter in self._pending.items():
            if reporter.summarize:
                with suppress(NotFound):
                    reporter.begin(self._status(key))

    def include(self, keys: Iterable[Key]) -> None:
        """Also wait for these, which only the change itself has shown to be concerned."""
        for key in keys:
            self._pending.setdefault(key, _Reporter(key))

    def wait(self, timeout_s: float) -> int:
        """Report every object that fails or is late. Returns the exit code."""
        deadline = time.monotonic() + timeout_s
        for key in list(self._pending):
            if not self._pending[key].summarize:
                self._check(key, quietly=True)
        self._start_watches()
        while self._pending:
            last = time.monotonic() >= deadline
            for key in list(self._pending):
                self._check(key)
            if last:
                break
            period_s = max(_SWEEP_PERIOD_S, _SWEEP_PERIOD_PER_OBJECT_S * len(self._pending))
            self._follow_watches(min(deadline, time.monotonic() + period_s))
        for key, reporter in self._pending.items():
            flag = "" if _namespace(key) == DEFAULT_NAMESPACE else f" -n {key.namespace}"
            mend = f"It stays applied; see `berth why {key.kind.lower()} {key.name}{flag}`."
            print_error(f"After {show_seconds(timeout_s)}, {key} is still {reporter.progress}. {mend}")
        return 1 if self._failed or self._pending else 0

    def _check(self, key: Key, *, quietly: bool = False) -> None:
        reporter, status = self._pending[key], None
        try:
            # The status is read before the verdict, so what is reported as progress is never the settled state.
            if not quietly:
                status = self._status(key)
                reporter.report_instances(status)
            item = self._client.wait(key.kind, key.name, "settled", namespace=_namespace(key), timeout_s=0)
        except TimedOut:
            if status:
                reporter.report_progress(status)
            return
        except Unavailable:
            raise
        except BerthError as error:
            print_error(error.message)
            self._failed = True
        else:
            reporter.report_instances(item["status"])
            outcome = queue_condition(item) if item["status"]["state"] == "Pending" else item["status"]["state"]
            echo(f"{reference(key.kind, item['metadata']['name'])} is {outcome}")
            _warn_of(key, item["status"])
        del self._pending[key]

    def _status(self, key: Key) -> Json:
        status: Json = self._client.get(key.kind, key.name, namespace=_namespace(key))["status"]
        return status

    def _start_watches(self) -> None:
        groups: dict[tuple[Kind, str], set[str]] = defaultdict(set)
        for key in self._pending:
            groups[key.kind, _namespace(key)].add(key.name)
        for (kind, namespace), names in list(groups.items())[:_MAX_WATCHES]:
            with suppress(BerthError):
                revision = next(self._client.pages(kind, namespace=namespace, limit=1))["revision"]
                threading.Thread(target=self._watch, args=(kind, namespace, names, revision), daemon=True).start()

    def _watch(self, kind: Kind, namespace: str, names: set[str], revision: int) -> None:
        only = min(names) if len(names) == 1 else None
        with suppress(BerthError):
            for change in self._client.watch(kind, revision, namespace=namespace, name=only):
                if (key := Key.of(kind, change["object"]["metadata"]["name"], namespace)).name in names:
                    self._changed.put(key)

    def _follow_watches(self, until: float) -> None:
        with suppress(queue.Empty):
            while self._pending and (left_s := until - time.monotonic()) > 0:
                changed = [self._changed.get(timeout=left_s)]
                changed += (self._changed.get() for _ in range(self._changed.qsize()))
                for key in dict.fromkeys(changed):
                    if key in self._pending:
                        self._check(key)


def _warn_of(key: Key, status: Json) -> None:
    """An object can be settled and still be of no use. What is pending has given its cause already."""
    has_cause = status["state"] == "Ready" or (status.get("reason") and status["state"] not in ("Pending", "Succeeded"))
    if has_cause and status.get("message"):
        echo_lines(f"warning: {reference(key.kind, key.name)}: {status['message']}", err=True)


def _namespace(key: Key) -> str:
    return key.namespace or DEFAULT_NAMESPACE
