"""The WHERE clause. Null equals only null and is neither above nor below anything, as are values of unlike types."""

import operator
from collections.abc import Callable
from typing import Any

import re2  # type: ignore[import-untyped]
from lark import Token

from berth.stream.mql.operands import Operand, as_text, operand
from berth.stream.mql.syntax import BadQuery, Node, branches, tokens

MAX_DEPTH = 32
MAX_TERMS = 128

# At worst RE2 takes a step for each instruction and each byte, so both are bounded, for the query as a whole.
MAX_INSTRUCTIONS = 4000
MAX_STEPS = 2**24
_PATTERN_MEMORY_BYTES = 2**18
_MAX_PATTERNS = 16

Test = Callable[[Any], bool]
Relation = Callable[[Any, Any], bool]


class TooLong(Exception):
    """An event has more text than the query's regular expressions may read."""


def _equal(left: object, right: object) -> bool:
    return left == right and isinstance(left, bool) == isinstance(right, bool)


def _ordered(relation: Relation) -> Relation:
    def holds(left: object, right: object) -> bool:
        if type(left) in (int, float):
            return type(right) in (int, float) and relation(left, right)
        return isinstance(left, str) and isinstance(right, str) and relation(left, right)

    return holds


_RELATIONS: dict[str, Relation] = {
    **dict.fromkeys(("=", "=="), _equal),
    **dict.fromkeys(("!=", "<>"), lambda left, right: not _equal(left, right)),
    "<": _ordered(operator.lt),
    "<=": _ordered(operator.le),
    ">": _ordered(operator.gt),
    ">=": _ordered(operator.ge),
}


class Conditions:
    """Compiles the conditions of one query, and keeps their total within bounds."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._terms = 0
        self._patterns = 0
        self._instructions = 0
        self.costly = False
        """Whether the time that a test takes depends on the event."""

    def compile(self, node: Node, depth: int = 0) -> Test:
        if depth > MAX_DEPTH:
            raise self._bad_query(f"The conditions are nested over {MAX_DEPTH} deep. Flatten them.", node)
        if node.data in ("any", "all", "negation"):
            tests = [self.compile(branch, depth + 1) for branch in branches(node)]
            if node.data == "negation":
                return lambda event: not tests[0](event)
            return _first(tests, outcome=node.data == "any")
        self._terms += 1
        if self._terms > MAX_TERMS:
            raise self._bad_query(f"There are over {MAX_TERMS} conditions. Use fewer.", node)
        return self._term(node)

    def _term(self, node: Node) -> Test:
        if node.data == "constant":
            truth = tokens(node)[0].lower() == "true"
            return lambda _: truth
        left = operand(branches(node)[0], self._text)
        self.costly |= left.many
        if node.data == "match":
            return self._match(left, tokens(node)[0])
        if node.data != "comparison":
            return _compare(left, _RELATIONS["=" if node.data == "absent" else "!="], Operand("null", lambda _: None))
        if (right := operand(branches(node)[1], self._text)).many:
            raise self._bad_query("Only the left side of a comparison may have [*]. Swap the sides.", branches(node)[1])
        return _compare(left, _RELATIONS[tokens(node)[0]], right)

    def _match(self, subject: Operand, token: Token) -> Test:
        fullmatch, read, many = self._pattern(token).fullmatch, subject.read, subject.many

        def test(event: object) -> bool:
            room = MAX_STEPS // self._instructions
            for value in read(event) if many else (read(event),):
                if (text := as_text(value)) is not None:
                    data = text.encode(errors="replace")
                    if (room := room - len(data)) < 0:
                        raise TooLong
                    if fullmatch(data):
                        return True
            return False

        return test

    def _pattern(self, token: Token) -> Any:
        options = re2.Options()
        options.max_mem, options.dot_nl = _PATTERN_MEMORY_BYTES, True
        options.never_capture, options.log_errors = True, False
        position = token.start_pos or 0
        try:
            pattern = re2.compile(token[1:-1].encode(), options)
        except re2.error as error:
            cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            mend = "Use RE2's syntax, which has no back-references and no look-around."
            raise BadQuery(f"This regular expression is refused ({cause[:80]}). {mend}", self._text, position) from None
        self.costly = True
        self._patterns += 1
        self._instructions += pattern.programsize
        if self._patterns > _MAX_PATTERNS or self._instructions > MAX_INSTRUCTIONS:
            mend = f"Use {_MAX_PATTERNS} at most, with smaller counts in braces."
            raise BadQuery(f"The regular expressions are too large. {mend}", self._text, position)
        return pattern

    def _bad_query(self, message: str, node: Node) -> BadQuery:
        return BadQuery(message, self._text, node.meta.start_pos)


def _first(tests: list[Test], *, outcome: bool) -> Test:
    """`outcome` as soon as one of the tests gives it: true for OR, and false for AND."""

    def test(event: object) -> bool:
        for each in tests:
            if each(event) is outcome:
                return outcome
        return not outcome

    return test


def _compare(left: Operand, holds: Relation, right: Operand) -> Test:
    read_left, read_right = left.read, right.read
    if left.many:
        return lambda event: any(holds(value, read_right(event)) for value in read_left(event))
    return lambda event: holds(read_left(event), read_right(event))
