"""Leader election: campaigning, renewing the lease, and knowing who leads.

The lease is kept from a thread of its own, so that neither a long step nor a queue of writes costs it.
"""

import asyncio
import logging
import math
import threading
from contextlib import suppress

from sqlalchemy.exc import DBAPIError

from berth.model.timeouts import stretched
from berth.server.control.feed import wait_and_clear
from berth.store.database import cause_of
from berth.store.leadership import LEASE_S, Candidate, Leader, Peer, Term
from berth.system.clock import uptime

log = logging.getLogger(__name__)

POLL_S = 0.2
REGISTER_EVERY_S = 1.0
STALL_S = 20.0
"""A server whose event loop has not run for this long neither keeps the lead nor takes it."""
LEAVE_TIMEOUT_S = 2.0
REACHED_S = stretched(3.5)
"""A server counts as within reach for this long after a node or another server has called it."""
GIVE_WAY_S = 1.0
"""One that is not leaves a vacant lead for this long to one that is."""


class Election:
    def __init__(self, candidate: Candidate) -> None:
        self._candidate = candidate
        self.term: Term | None = None
        """This server's. It does not campaign again until `step_down` has cleared it."""
        self.peers: dict[str, Peer] = {}
        self.reached_at = -math.inf
        """When a node or another server last called this one."""
        self.may_lose_writes = False
        """Whether a fail-over of the database could, as of this server's last term."""
        self._last_led: tuple[str, float] = "", -math.inf
        self._seen: tuple[Leader | None, float] = None, 0.0
        self._loop_alive_at = uptime()
        self._register_at = self._campaign_at = 0.0
        self._loop, self._elected = asyncio.get_running_loop(), asyncio.Event()
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._run, name="election", daemon=True)

    @property
    def other_leader(self) -> Leader | None:
        leader, seen_at = self._seen
        # At this server's own address it is an earlier run, whose lease has yet to end.
        fresh = leader and leader.address != self._candidate.address and uptime() < seen_at + LEASE_S
        return leader if fresh else None

    @property
    def others_in_reach(self) -> set[str]:
        return {server for server, peer in self.peers.items() if peer.unreached_s < REACHED_S}

    def note_reached(self, ago_s: float = 0) -> None:
        self.reached_at = max(self.reached_at, uptime() - ago_s)

    def start(self) -> None:
        self._thread.start()

    async def tick(self) -> None:
        """Return when a term has begun, or after a moment. It must be called all the time."""
        await wait_and_clear(self._elected, POLL_S / 2)
        self._loop_alive_at = uptime()

    def step_down(self, pause_s: float = 0) -> None:
        if self.term:
            self.term.end()
        self._campaign_at, self.term = uptime() + pause_s, None

    async def leave(self) -> None:
        self._leaving.set()
        await asyncio.to_thread(self._thread.join, LEAVE_TIMEOUT_S)

    def _run(self) -> None:
        failing = False
        while not self._leaving.is_set():
            try:
                self._poll()
                if failing:
                    log.info("The database answers again.")
                failing = False
            except DBAPIError as error:
                if not failing:
                    log.warning("The database does not answer (%s). Tasks run on.", cause_of(error))
                failing = True
            except Exception:
                log.exception("The election failed, and goes on")
            self._leaving.wait(POLL_S)
        self.step_down()
        with suppress(DBAPIError):
            self._candidate.leave()

    def _poll(self) -> None:
        candidate, now = self._candidate, uptime()
        responsive = now < self._loop_alive_at + STALL_S
        if now >= self._register_at:
            self.peers, self._register_at = candidate.attend(now - self.reached_at), now + REGISTER_EVERY_S
            if self.term:
                self.may_lose_writes = candidate.replicates_asynchronously()
        if (term := self.term) and not term.over:
            if responsive:
                candidate.renew(term)
            return
        if (leader := candidate.leader()) and leader.server == candidate.server:
            candidate.release()
            leader = None
        self._seen = leader, now
        if leader:
            self._last_led = leader.server, now
        elif responsive and not term and self._may_campaign(now) and (won := candidate.claim()):
            self.term = won
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._elected.set)

    def _may_campaign(self, now: float) -> bool:
        last_leader, led_at = self._last_led
        outdone = now >= self.reached_at + REACHED_S and self.others_in_reach - {last_leader}
        return now >= self._campaign_at and not (outdone and now < led_at + GIVE_WAY_S)
