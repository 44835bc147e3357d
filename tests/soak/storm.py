"""The faults, and the storm that deals them out so that they overlap.

A fault is a context: it lasts for the length of a `with`, and then is mended as an operator or time would mend it.
All of this runs on the main thread, because a daemon dies with the thread that started it.
"""

import os
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, suppress
from subprocess import TimeoutExpired
from typing import NamedTuple

from tests.e2e.harness.waiting import PATIENCE_S

FAULT_EVERY_S = 3
SHORTEST_FAULT_S, LONGEST_FAULT_S = 0.2, 20
HINDERED_LEAVING_S = 10
"""Then a leaving agent is killed if it may be waiting out another fault, which cannot end while this thread waits."""


@contextmanager
def killed(fleet, machine, chance):
    machine.kill()
    yield
    machine.launch()


@contextmanager
def without_power(fleet, machine, chance):
    machine.lose_power()
    yield
    machine.launch()


@contextmanager
def interrupted(fleet, machine, chance):
    machine.process.send_signal(signal.SIGINT if machine.has_greeted else signal.SIGKILL)
    yield
    if fleet.faults_on(machine, *fleet.servers) > 1:
        with suppress(TimeoutExpired):
            machine.process.wait(HINDERED_LEAVING_S)
        machine.process.kill()
    machine.process.wait(PATIENCE_S)
    machine.launch()


def paused(fleet, machine, chance):
    return machine.paused()


def cut_off(fleet, machine, chance):
    return fleet.network[machine.name].cut_off()


def disk_full(fleet, machine, chance):
    return fleet.disks[machine.name].full()


@contextmanager
def process_killed(fleet, machine, chance):
    """Any one: a user's program, or a sandbox, gofer, supervisor or monitor of Berth's."""
    pids = sorted(machine.processes())
    with _holding([chance.choice(pids)] if pids else []) as send:
        send(signal.SIGKILL)
    yield


@contextmanager
def task_killed(fleet, machine, chance):
    with _holding(_one_task(machine, chance)) as send:
        send(signal.SIGKILL)
    yield


@contextmanager
def task_paused(fleet, machine, chance):
    with _holding(_one_task(machine, chance)) as send:
        send(signal.SIGSTOP)
        try:
            yield
        finally:
            send(signal.SIGCONT)


def _one_task(machine, chance):
    """The processes of a sandbox, or as often of any other task."""
    others = [path.name for runtime in ("process", "podman") for path in machine.node_folder.glob(f"{runtime}/*")]
    sorts = [sorted(attempts) for attempts in (machine.sandboxes(), others) if attempts]
    return machine.processes(chance.choice(chance.choice(sorts))) if sorts else []


@contextmanager
def _holding(pids):
    """Gives a function that signals them. It goes by pidfd, since a pid may be another's by the time it is called."""

    def send(number):
        for handle in handles:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(handle, number)

    with ExitStack() as stack:
        handles = []
        for pid in pids:
            with suppress(ProcessLookupError):
                handles.append(os.pidfd_open(pid))
                stack.callback(os.close, handles[-1])
        yield send


class Fault(NamedTuple):
    strike: Callable
    victims: str
    """`servers` or `nodes`."""
    part: str | None
    """What of a machine it holds while it lasts, which no other fault can then hold. None if it is over at once."""

    def __str__(self):
        return f"{self.victims[:-1]} {self.strike.__name__.replace('_', ' ')}"

    def ends_a_life_in(self, fleet):
        """A pause ends a leader's term too, and the standby that takes over then grows to a leader's size."""
        deposes = self.strike is paused and self.victims == "servers" and len(fleet.servers) > 1
        return deposes or self.strike in (killed, without_power, interrupted)


FAULTS = [
    *(Fault(strike, "servers", "daemon") for strike in (killed, paused)),
    *(Fault(strike, "nodes", "daemon") for strike in (killed, paused, without_power, interrupted)),
    *(Fault(cut_off, victims, "link") for victims in ("servers", "nodes")),
    *(Fault(disk_full, victims, "disk") for victims in ("servers", "nodes")),
    Fault(task_paused, "nodes", "task"),
    *(Fault(strike, "nodes", None) for strike in (process_killed, task_killed, task_killed)),
]


def deck(chance):
    """Every fault comes once before any comes again, so that a short storm has them all."""
    while True:
        yield from chance.sample(FAULTS, len(FAULTS))


class Blow(NamedTuple):
    begins_s: float
    ends_s: float
    fault: Fault
    machine: object


class Storm:
    def __init__(self, fleet, chance, pace):
        self._fleet, self._pace = fleet, pace
        self._planning, self._aiming = (random.Random(chance.random()) for _ in range(2))
        self.tally = Counter()

    def blow(self, faults, duration_s, *, spare_daemons):
        """Returns once every fault is mended."""
        allowed = (each for each in faults if not (spare_daemons and each.ends_a_life_in(self._fleet)))
        blows = self._plan(allowed, duration_s * self._pace)
        agenda = sorted((at_s, number) for number, blow in enumerate(blows) for at_s in (blow.begins_s, blow.ends_s))
        now_s, lasting = 0, {}
        with ExitStack() as in_any_case:
            for at_s, number in agenda:
                time.sleep((at_s - now_s) / self._pace)  # This picks the moment, and waits for nothing.
                now_s = at_s
                if number in lasting:
                    lasting.pop(number).close()
                else:
                    lasting[number] = in_any_case.enter_context(ExitStack())
                    self._strike(blows[number], lasting[number])

    def _plan(self, faults, duration_s):
        """Each fault begins at a moment of its own, or as soon after as a victim is free for it."""
        chance, blows, free_at = self._planning, [], Counter()
        for at_s in sorted(chance.uniform(0, duration_s) for _ in range(int(duration_s / FAULT_EVERY_S))):
            fault = next(faults)
            machine = chance.choice(getattr(self._fleet, fault.victims))
            begins_s = max(at_s, free_at[machine, fault.part])
            # Most are short, and some outlast a node's lease.
            length_s = SHORTEST_FAULT_S + (LONGEST_FAULT_S - SHORTEST_FAULT_S) * chance.random() ** 3
            length_s *= bool(fault.part)
            blows.append(Blow(begins_s, begins_s + length_s, fault, machine))
            free_at[machine, fault.part] = begins_s + length_s + SHORTEST_FAULT_S
        return blows

    def _strike(self, blow, stack):
        lasting = f", for {(blow.ends_s - blow.begins_s) / self._pace:.1f} s" if blow.fault.part else ""
        print(f"  {time.strftime('%X')} {blow.machine.name}: {blow.fault}{lasting}")
        stack.enter_context(self._fleet.afflicted(blow.machine))
        stack.enter_context(blow.fault.strike(self._fleet, blow.machine, self._aiming))
        self.tally[str(blow.fault)] += 1
