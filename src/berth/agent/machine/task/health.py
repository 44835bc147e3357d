"""Whether an actor's program still answers.

Any answer proves it healthy, so one that serves its requests is never probed. The probe begins when a request has gone
unanswered for a while, or a restore has been followed by no answer. A probe cannot tell a program that is hung from one
that is busy with a single long request. So failures only change the status at first, and in the end the actor is
suspended, not killed: it goes on from where it was when it is next woken.
"""

from berth.agent.machine.events import TrafficSeen
from berth.model.attempts import Launch, Silence
from berth.model.quantities import seconds
from berth.model.timeouts import stretched

PROBE_AFTER_S = stretched(3.0)
BUSY_FACTOR = 30
"""A program gets this many times `startTimeout` if it may be at work for a client that still waits."""


class Health:
    def __init__(self, launch: Launch) -> None:
        probe = launch.actor_probe
        self._period_s = max(seconds(probe.every), stretched(seconds(probe.timeout)))
        self._tolerated = probe.failures
        self._hung_after_s = launch.start_timeout_s
        # A suspend would cost this one its memory, which its template has asked Berth to leave alone.
        self._stays_awake = bool(launch.actor and launch.actor.suspend_after_s is None and not launch.saves_memory)

        self.answered = False
        self.silence = Silence.NONE
        self.probe_at: float | None = None
        self._silent_since = 0.0
        self._failures = 0
        self._oldest_request_at: float | None = None

    def needs_cpu(self, now: float) -> bool:
        """A suspect actor must stay thawed, or it could neither answer nor be found hung."""
        return self.silence is not Silence.NONE and (self._failures > 0 or self.probe_is_due(now))

    def may_be_hung(self, *, busy: bool) -> bool:
        """A request in flight that is not yet answered is no sign of that."""
        return self._failures > 0 or (self.silence is not Silence.NONE and not busy)

    def probe_is_due(self, now: float) -> bool:
        return self.probe_at is not None and self.probe_at <= now

    def restored(self, now: float) -> None:
        self.probe_at = now + PROBE_AFTER_S

    def thawed(self, now: float) -> None:
        """Delay the check of its restore, which the request that has thawed it may make needless."""
        if self.probe_at is not None and self.silence is Silence.NONE:
            self.restored(now)

    def adopted(self, silence: Silence, now: float) -> None:
        """The last agent's verdict stands, but its count of failures is lost."""
        self.silence, self._silent_since, self._failures, self.probe_at = silence, now, self._tolerated, now

    def traffic_seen(self, traffic: TrafficSeen, now: float) -> None:
        self._oldest_request_at = None if traffic.oldest_s is None else now - traffic.oldest_s
        if traffic.answered:
            self.found_healthy()
        if traffic.unanswered and self.silence is Silence.NONE:
            self.silence, self._silent_since = Silence.UNANSWERED, now
            self.probe_at = now + PROBE_AFTER_S

    def found_healthy(self) -> None:
        self.answered, self.silence, self.probe_at, self._failures = True, Silence.NONE, None, 0

    def probe_began(self, now: float) -> None:
        self.probe_at = now + self._period_s

    def probe_failed(self, now: float, *, busy: bool) -> None:
        """Time is counted in probes, so that the time that it spends frozen does not count."""
        if self.probe_at is None:
            return  # It has answered a request meanwhile.
        if self.silence is Silence.NONE:
            self._silent_since = now
        self._failures += 1
        at_work = busy and self._oldest_request_at is not None and self._oldest_request_at <= self._silent_since
        hung_after_s = self._hung_after_s * (BUSY_FACTOR if at_work or self._stays_awake else 1)
        if self._failures < self._tolerated:
            self.silence = Silence.UNANSWERED
        elif self._failures * self._period_s < hung_after_s:
            self.silence = Silence.UNRESPONSIVE
        else:
            self.silence = Silence.HUNG
