"""Fields and literals, as functions of an event. What an event lacks reads as null."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lark import Token

from berth.stream.mql.syntax import BadQuery, Node, tokens, unquoted

_MAX_STEPS = 16

Reader = Callable[[Any], Any]
Step = str | int | None
"""A key, an index, or None for every element."""


class Operand(NamedTuple):
    name: str
    """What it is called in a selection."""
    read: Reader
    many: bool = False
    """It has a `[*]`, so it reads a list of values."""


def operand(node: Node, text: str) -> Operand:
    return _field(node, text) if node.data == "field" else _literal(node)


def _literal(node: Node) -> Operand:
    value: object = None
    name = "null"
    for token in tokens(node):
        value = name = unquoted(token)
        if token.type == "BOOLEAN":
            value = token.lower() == "true"
        elif token.type == "NUMBER":
            value = int(token) if token.lstrip("-").isdigit() else float(token)
    return Operand(name, lambda _: value)


def _field(node: Node, text: str) -> Operand:
    first, *rest = tokens(node)
    if len(rest) > _MAX_STEPS:
        raise BadQuery(f"This field is nested over {_MAX_STEPS} deep. Use one above it.", text, node.meta.start_pos)
    steps = [_step(token, text) for token in rest]
    if first != "e" or not rest:
        steps.insert(0, str(first))
    name = ".".join("*" if step is None else str(step) for step in steps)
    return Operand(name, _every(steps), many=True) if None in steps else Operand(name, _one(steps))


def _step(token: Token, text: str) -> Step:
    if token.type == "NUMBER" and not token.isdigit():
        raise BadQuery("This is not an index. Write 0 or more, or a key in quotes.", text, token.start_pos or 0)
    return int(token) if token.type == "NUMBER" else None if token.type == "STAR" else unquoted(token)


def _child(value: object, step: Step) -> object:
    if isinstance(value, dict):
        return value.get(step)
    return value[step] if isinstance(value, list | tuple) and isinstance(step, int) and step < len(value) else None


def _one(steps: list[Step]) -> Reader:
    if isinstance(key := steps[0], str) and len(steps) == 1:
        return lambda event: event.get(key) if isinstance(event, dict) else None

    def read(value: object) -> object:
        for step in steps:
            value = _child(value, step)
        return value

    return read


def _every(steps: list[Step]) -> Reader:
    def read(event: object) -> list[object]:
        values = [event]
        for step in steps:
            if step is None:
                values = [element for value in values for element in _elements(value)]
            else:
                values = [_child(value, step) for value in values]
        return values

    return read


def _elements(value: object) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()


def as_text(value: object) -> str | None:
    """A scalar as JSON writes it, without quotes."""
    if isinstance(value, bool):
        return "true" if value else "false"
    return str(value) if isinstance(value, str | int | float) else None
