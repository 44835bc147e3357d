"""Watches from outside, as a user could, that nothing stays stuck and that nothing stale is shown."""

import random
import time
from datetime import datetime

from berth.core.workloads.attempts import NODE_FIRST_S
from berth.model.link.messages import CHECKPOINT_TIMEOUT_S, CLEAN_UP_TIMEOUT_S
from tests.soak.fleet import NODE_TIMEOUT_S
from tests.soak.users import User

KINDS = ("actor", "service", "job", "stream")
LATENESS_S = 10
"""For a server to come back, and for this thread to be scheduled."""

_STARTING_S = 30 + 120 + NODE_FIRST_S
BOUNDS_S = {
    "Starting": _STARTING_S,
    "Resuming": _STARTING_S,
    "Suspending": CHECKPOINT_TIMEOUT_S + NODE_FIRST_S,
    "Stopping": 10 + CLEAN_UP_TIMEOUT_S + NODE_FIRST_S,
}
"""From the default timeouts and grace, which the built-in template has. The soak's own work has shorter ones."""


class Watchman(User):
    def __init__(self, fleet):
        super().__init__(fleet, random.Random(0))

    def act(self):
        for kind in KINDS:
            asked_at, undisturbed_s = time.time(), self.fleet.undisturbed_s
            for each in self.client.list(kind):
                complaints = list(breaches(each["status"], asked_at, min(undisturbed_s, self.fleet.undisturbed_s)))
                assert not complaints, f"{kind} {each['metadata']['name']}: {complaints}: {each['status']}"


def breaches(status, now, undisturbed_s):
    def age_s(moment):
        return min(now - datetime.fromisoformat(moment).timestamp(), undisturbed_s) - LATENESS_S

    if status["state"] == "Pending" and not status["reason"]:
        yield "it waits and does not say why"
    if status["state"] in ("Running", "Frozen") and age_s(status["observedAt"]) > NODE_TIMEOUT_S:
        yield "it is shown as well, by a node that has been silent for more than its lease"
    for instance in status["instances"]:
        if age_s(instance["since"]) > BOUNDS_S.get(instance["state"], float("inf")):
            yield f"attempt {instance['attempt']} is {instance['state']} past its deadline"
