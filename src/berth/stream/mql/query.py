"""A whole query: which events pass, what is kept of them, and how much of a worker's time that may take."""

import time
from typing import Any

from berth.stream.mql.conditions import MAX_TERMS, Conditions, Test
from berth.stream.mql.operands import Reader, operand
from berth.stream.mql.sampling import sampler
from berth.stream.mql.syntax import BadQuery, Node, branches, parse, tokens, unquoted

# A query whose cost depends on the events earns CPU time with each event and with the clock, and may save some up.
_EARNED_PER_EVENT_S = 50e-6
_EARNED_PER_SECOND_S = 0.05
_MAX_SAVED_S = 0.1


class Query:
    """Gives what a subscriber wants of an event, or None. It never raises, and never changes the event."""

    def __init__(self, tests: list[Test], columns: dict[str, Reader] | None, *, costly: bool) -> None:
        self._tests = tests
        self._columns = columns
        self._costly = costly
        self._saved_s = _MAX_SAVED_S
        self._earned_at = time.monotonic()
        self.skipped = 0
        """Events that it could not judge, or not in the time that it has."""

    def __call__(self, event: Any) -> Any:
        if not self._costly:
            return self._apply(event)
        now = time.monotonic()
        earned_s = _EARNED_PER_EVENT_S + (now - self._earned_at) * _EARNED_PER_SECOND_S
        self._saved_s, self._earned_at = min(self._saved_s + earned_s, _MAX_SAVED_S), now
        if self._saved_s < 0:
            self.skipped += 1
            return None
        began_s = time.thread_time()
        result = self._apply(event)
        self._saved_s -= time.thread_time() - began_s
        return result

    def _apply(self, event: Any) -> Any:
        try:
            for test in self._tests:
                if not test(event):
                    return None
            return event if self._columns is None else {name: read(event) for name, read in self._columns.items()}
        except Exception:  # An event may hold any object, whose comparisons may do anything.
            self.skipped += 1
            return None


def compile_query(text: str) -> Query:
    """Raises `BadQuery`."""
    clauses = {str(clause.data): clause for clause in branches(parse(text))}
    columns, many = _columns(branches(clauses["selection"]), text)
    conditions = Conditions(text)
    tests = [conditions.compile(branches(clauses["where"])[0])] if "where" in clauses else []
    if "sample" in clauses:  # It goes first, as it is the cheaper.
        tests.insert(0, sampler(tokens(clauses["sample"])[0], text))
    return Query(tests, columns or None, costly=many or conditions.costly)


def _columns(nodes: list[Node], text: str) -> tuple[dict[str, Reader], bool]:
    """Also says whether any has a `[*]`."""
    if len(nodes) > MAX_TERMS:
        raise BadQuery(f"Over {MAX_TERMS} fields are selected. Write *.", text, nodes[MAX_TERMS].meta.start_pos)
    operands = [operand(branches(node)[0], text) for node in nodes]
    names = [next(map(unquoted, tokens(node)), each.name) for node, each in zip(nodes, operands, strict=True)]
    return {name: each.read for name, each in zip(names, operands, strict=True)}, any(each.many for each in operands)
