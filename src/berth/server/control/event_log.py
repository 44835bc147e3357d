"""Logs what has been committed: faults and node events or, at the level debug, every attempt's transitions."""

import logging

from berth.core.lifecycle import Fault, fault_of
from berth.core.state.outcome import Moved, Outcome
from berth.model.api.status import Event
from berth.model.names import Key, Kind
from berth.model.quantities import show_seconds
from berth.system.logs import about

log = logging.getLogger(__name__)

_NOTABLE = ("Failed", "Crashed", "RolledBack", "SuspendFailed", "RestoreConfirmed")


def log_outcome(outcome: Outcome) -> None:
    verbose = log.isEnabledFor(logging.DEBUG)
    for event in outcome.events:
        if event.kind is Kind.NODE or event.reason in _NOTABLE:
            _log_event(logging.INFO, event)
        elif verbose:
            _log_event(logging.DEBUG, event)
    for observation in outcome.observations:
        if not isinstance(observation, Moved):
            continue
        if observation.ending and fault_of(observation.ending.reason) is not Fault.NONE:
            fields = _about(observation, reason=observation.ending.reason)
            log.info("%s: %s", observation.key, _first_line(observation.ending.message), extra=fields)
        elif verbose:
            after = f", after {show_seconds(observation.lasted_s)} {observation.was}" if observation.was else ""
            fields = _about(observation, reason=observation.ending.reason if observation.ending else None)
            log.debug("Attempt %s is %s%s.", observation.attempt, observation.phase, after, extra=fields)


def _log_event(level: int, event: Event) -> None:
    key, node = Key(event.kind, event.namespace or "", event.name), event.name if event.kind is Kind.NODE else None
    fields = about(key, attempt=event.attempt, node=node, reason=event.reason, by=event.by)
    log.log(level, "%s: %s", key, _first_line(event.message), extra=fields)


def _about(moved: Moved, reason: str | None) -> dict[str, dict[str, str]]:
    return about(moved.key, attempt=moved.attempt, node=moved.node, phase=moved.phase, reason=reason)


def _first_line(message: str) -> str:
    """Later lines quote a program's output, which is its owner's to read."""
    return message.partition("\n")[0].removesuffix(" Its last output:")
