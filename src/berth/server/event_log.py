"""Tells the log what has been committed: faults and nodes' news or, at the level debug, every attempt's steps."""

import logging

from berth.core.lifecycle import Fault, fault_of
from berth.core.state.outcome import Moved, Outcome
from berth.model.api.status import Event
from berth.model.names import Key, Kind
from berth.model.quantities import show_seconds
from berth.system.logs import about

log = logging.getLogger(__name__)

_NOTABLE = ("Failed", "Crashed", "RolledBack", "SuspendFailed", "RestoreConfirmed")


def narrate(outcome: Outcome) -> None:
    in_full = log.isEnabledFor(logging.DEBUG)
    for event in outcome.events:
        if event.kind is Kind.NODE or event.reason in _NOTABLE:
            _tell_event(logging.INFO, event)
        elif in_full:
            _tell_event(logging.DEBUG, event)
    for seen in outcome.observations:
        if not isinstance(seen, Moved):
            continue
        if seen.ending and fault_of(seen.ending.reason) is not Fault.NONE:
            fields = _about(seen, reason=seen.ending.reason)
            log.info("%s: %s", seen.key, _gist(seen.ending.message), extra=fields)
        elif in_full:
            after = f", after {show_seconds(seen.lasted_s)} {seen.was}" if seen.was else ""
            fields = _about(seen, reason=seen.ending.reason if seen.ending else None)
            log.debug("Attempt %s is %s%s.", seen.attempt, seen.phase, after, extra=fields)


def _tell_event(level: int, event: Event) -> None:
    key, node = Key(event.kind, event.namespace or "", event.name), event.name if event.kind is Kind.NODE else None
    fields = about(key, attempt=event.attempt, node=node, reason=event.reason, by=event.by)
    log.log(level, "%s: %s", key, _gist(event.message), extra=fields)


def _about(moved: Moved, reason: str | None) -> dict[str, dict[str, str]]:
    return about(moved.key, attempt=moved.attempt, node=moved.node, phase=moved.phase, reason=reason)


def _gist(message: str) -> str:
    """Later lines quote a program's output, which is its owner's to read."""
    return message.partition("\n")[0].removesuffix(" Its last output:")
