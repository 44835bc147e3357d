"""Users of actors, who hold Berth to what it has acknowledged: a count, a save, a suspend, a fork."""

import time
from collections import deque
from contextlib import suppress
from datetime import datetime

from berth.model.errors import NotFound
from tests.e2e.harness import manifests
from tests.e2e.harness.actors import fetch
from tests.soak.users import RECOVERY, User, patiently

COUNTERS = {"gvisor": 5, "process": 2}
WORKERS = {"gvisor": 3, "process": 1}
IDLE = {"freezeAfter": "1s", "suspendAfter": "4s"}


def users(fleet, chance):
    spec = {"access": "public", "recovery": RECOVERY, "saveEvery": "2s"}
    for runtime, workers in WORKERS.items():
        template = manifests.template(runtime, runtime, pool=runtime, idle=IDLE, spec=spec, stopGrace="2s")
        fleet.apply(manifests.pool(runtime, workers), template)
    names = [(f"{runtime}-{number}", runtime) for runtime, count in COUNTERS.items() for number in range(count)]
    return [*(Counting(fleet, chance, *each) for each in names), Forking(fleet, chance)]


class Memory:
    """What an actor's count may be, from all that its one user has been told."""

    def __init__(self):
        self.counted = 0
        self.saved = 0
        """As of the last suspend that was acknowledged, or the last save that was reported."""
        self.answers = deque(maxlen=100)
        """When each came, and its count."""
        self._rollbacks = 0
        self.unanswered = 0
        """Requests that may have counted, or may yet."""

    def observe(self, count, rollback_reported):
        """`count` answers a request for one more. Returns whether it has gone back."""
        if went_back := count <= self.counted:
            assert rollback_reported(), f"the count went from {self.counted} to {count} with no rollback reported"
            assert count > self.saved, f"{self.saved} was acknowledged as saved, and the count is now {count}"
        else:
            self.unanswered -= count - self.counted - 1
            assert self.unanswered >= 0, f"the count went from {self.counted} to {count}: a request came twice"
        self.counted = count
        self.answers.append((time.time(), count))
        return went_back

    def note_save(self, saved_at, rollbacks):
        """A save has all that was answered before it, unless the actor went back in between."""
        if rollbacks != self._rollbacks:
            self.answers.clear()
        self._rollbacks = rollbacks
        self.saved = max([self.saved, *(count for at, count in self.answers if at < saved_at)])


class ActorUser(User):
    def __init__(self, fleet, chance, name):
        super().__init__(fleet, chance)
        self.name, self.memory = name, Memory()
        self.heard = deque(maxlen=8)
        self._asked_at = 0
        """When the last request that had an answer was sent."""

    def count_one(self):
        """The new count, or None if the request was not delivered."""
        raise NotImplementedError

    def count(self):
        asked_at = time.time()
        self.memory.unanswered += 1
        count = self.count_one()
        self.memory.unanswered -= 1
        if count is not None:
            try:
                self.tally["rollbacks seen"] += self.memory.observe(count, self.rolled_back)
            except AssertionError as error:
                error.add_note("\n".join([f"It is actor {self.name}, at {time.strftime('%X')}.", *self.heard]))
                raise
            self.tally["counts"] += 1
            self._asked_at = asked_at
        return count

    def suspend(self):
        self.client.suspend(self.name, timeout_s=20)
        if not self.rolled_back():
            self.memory.saved = self.memory.counted
            self.tally["suspends"] += 1

    def look_at_saves(self):
        status, before = self.fleet.status("actor", self.name), self.memory.saved
        saved_at = datetime.fromisoformat(status["savedAt"]).timestamp() if status["savedAt"] else 0
        self.memory.note_save(saved_at, status["rollbacks"])
        self.tally["saves relied on"] += self.memory.saved > before

    def rolled_back(self):
        """Whether a rollback has been reported since its last answer."""
        events = patiently(lambda: list(self.client.events(kind="actor", name=self.name, limit=200)))
        times = [datetime.fromisoformat(each["time"]).timestamp() for each in events if each["reason"] == "RolledBack"]
        return any(at >= self._asked_at for at in times)

    def mend(self):
        """A sandbox that is killed twice as it is restored leaves its actor crashed, by design."""
        if self.fleet.status("actor", self.name)["state"] == "Crashed":
            self.client.resume(self.name, timeout_s=20)
            self.tally["crashes mended"] += 1

    def verify(self):
        patiently(lambda: self.mend() or self.count())


class Counting(ActorUser):
    """Sends requests to any router."""

    pause_s = 1.5

    def __init__(self, fleet, chance, name, template):
        super().__init__(fleet, chance, name)
        fleet.apply(manifests.actor(name, template))

    def act(self):
        self.chance.choices([self.count, self.suspend, self.mend], [8, 1, 1])[0]()
        self.look_at_saves()

    def count_one(self):
        router = self.chance.choice(self.fleet.routers)
        try:
            reply = fetch(router, "POST", "/count", headers={"Host": f"{self.name}.default.localhost"})
        except ConnectionRefusedError:
            return None
        assert reply.status in (200, 502, 503), reply
        self.heard.append(f"{time.strftime('%X')} {router[0]} {reply.status} {reply.json}")
        if reply.status == 502:
            raise ConnectionError(reply.json["message"])
        if reply.status == 503:
            self.tally["requests refused"] += 1
            return None
        assert reply.json["actor"] == self.name
        assert reply.json["count"] == reply.json["onFile"], "its memory and its files are of different moments"
        return reply.json["count"]


class Forking(ActorUser):
    """Runs commands in a sandbox through the SDK, and forks it."""

    pause_s = 3.0

    def __init__(self, fleet, chance):
        super().__init__(fleet, chance, "box")
        self._box = self.client.actors.create(self.name)

    def act(self):
        self.chance.choices([self.count, self.suspend, self.fork, self.mend], [4, 1, 1, 1])[0]()
        self.look_at_saves()

    def count_one(self):
        return self._count_in(self._box)

    def fork(self):
        with suppress(NotFound):
            self.client.actors.named("twin").delete(timeout_s=20)
        count = self._count_in(self._box.fork("twin", timeout_s=20))
        assert count > self.memory.counted or self.rolled_back(), f"a fork at {self.memory.counted} counts {count}"
        self.tally["forks"] += 1

    @staticmethod
    def _count_in(box):
        result = box.exec(["sh", "-c", "printf . >>/tmp/count && wc -c </tmp/count"])
        if result.exit_code:
            raise ConnectionError("the command was killed")
        return int(result.stdout)
