"""Handlebars as Ankaios renders it: strict, unescaped, with its `indent` partial and the Rust engine's helpers.

The library parses and renders, and sees only text, lists and maps, so there is no file or code to reach. It has no
bound on work or output. So between the two steps a meter is put around every tag and at the start of every body,
which takes the library's tree, and is why its version is held.
"""

import operator
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from dotpromptz_handlebars import HelperOptions, StrictModeError
from dotpromptz_handlebars._render import compile_template, render_program
from dotpromptz_handlebars._types import Block, HelperFn, InlinePartial, Mustache, Node, Partial, PartialBlock, Text

from berth.formats.limits import MAX_BYTES, MAX_DOCUMENT_CHARS
from berth.model.errors import Invalid
from berth.validation.wording import excerpt, quoted

# The parser's time grows with the product of these, and it cannot be interrupted.
MAX_TEMPLATE_CHARS = 2**18
MAX_TAGS = 2000
MAX_TAG_CHARS = 1000

_TAG = re.compile(r"(?s:\{\{\{\{raw\}\}\}\}.*?(?:\{\{\{\{/raw\}\}\}\}|\Z))|(?<!\\)\{\{(?!~?!)([^{}]*+)")
_WORD = re.compile(r""""[^"]*+"|'[^']*+'|[^\s()="'~]++""")
_INDEX = re.compile(r"\[[^\[\]]*+\]|(?<=[./])([0-9]++)(?![\w-])")
_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
_DEFINED = "$defined"
_SHOWN = "$shown"


class Budget:
    """What all the templates of one command may cost together. The clock is for steps that are few but slow."""

    def __init__(self, steps: int = 200_000, chars: int = 2 * MAX_BYTES, cpu_s: float = 5) -> None:
        self._steps, self._chars, self._cpu_s = steps, chars, cpu_s
        self._since = time.thread_time()

    def resume(self) -> None:
        self._since = time.thread_time()

    def spend(self, chars: int) -> None:
        now = time.thread_time()
        self._steps, self._chars = self._steps - 1, self._chars - chars
        self._cpu_s, self._since = self._cpu_s - (now - self._since), now
        if chars > MAX_DOCUMENT_CHARS or self._chars < 0:
            raise Invalid("the template gives too much text. Use fewer loops, or smaller configs.")
        if self._steps < 0 or self._cpu_s < 0:
            raise Invalid("the template takes too much work. Use fewer loops and partials.")


def render(template: str, values: Mapping[str, Any], budget: Budget) -> str:
    if "{{" not in template:
        return template
    if len(template) > MAX_TEMPLATE_CHARS or template.count("{{") > MAX_TAGS:
        bound = f"{MAX_TEMPLATE_CHARS >> 10} KiB or {MAX_TAGS:,} tags"
        raise Invalid(f"the template is over {bound}. Move its text into a config.")
    budget.resume()
    meter = _Meter(budget)
    try:
        program = meter.body(compile_template(_TAG.sub(_bracket_indexes, template)))
        partials = {"indent": meter.body(compile_template("{{content}}"))}
        text = render_program(
            program, values, data=None, helpers=meter.helpers, partials=partials, escape_html=False, strict=True
        )
    except StrictModeError as error:
        raise _undefined(error.path) from None
    except RecursionError:
        raise Invalid("the template nests too deep. Remove any partial that includes itself.") from None
    except (ValueError, LookupError) as error:
        cause = excerpt(str(error)) if isinstance(error, ValueError) else "a tag is incomplete"
        raise Invalid(f"the template is not valid Handlebars: {cause}. Check its tags.") from None
    budget.spend(len(text))
    return text


def _bracket_indexes(tag: re.Match[str]) -> str:
    """The Rust engine takes `items.2` for `items.[2]`."""

    def path(word: re.Match[str]) -> str:
        if word[0][0] in "\"'" or _NUMBER.fullmatch(word[0]):
            return word[0]
        return _INDEX.sub(lambda step: f"[{step[1]}]" if step[1] else step[0], word[0])

    return "{{" + _WORD.sub(path, tag[1]) if tag[1] else tag[0]


def _undefined(path: str) -> Invalid:
    return Invalid(f'the template uses {quoted(path)}, which is not defined. Check the workload\'s "configs".')


def _call(name: str, *args: str) -> dict[str, Any]:
    return {"name": name, "args": list(args), "hash": {}, "params": []}


class _Meter:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.helpers: dict[str, HelperFn] = dict(_HELPERS)

    def body(self, nodes: list[Node]) -> list[Node]:
        """Even an empty body costs a step, or loops of nothing would be free."""
        chars = sum(len(node.value) for node in nodes if isinstance(node, Text))
        entry = Mustache(self._register(lambda _args, _options: self._budget.spend(chars)))
        return [entry, *map(self._node, nodes)]

    def _node(self, node: Node) -> Node:
        match node:
            case InlinePartial():
                return replace(node, body=self.body(node.body))
            case Mustache(call):
                _check_length(call["name"], *call["args"], *call["hash"].values())
                if not (call["args"] or call["hash"] or call["name"] in _HELPERS):
                    node = Mustache(_call(_SHOWN, _defined(call["name"])))
                return self._around(node)
            case Block(call, body, inverse):
                _check_length(call["name"], *call["args"], *call["hash"].values())
                if call["name"] in ("each", "with") and not inverse:
                    call = call | {"args": [_defined(word) for word in call["args"]]}
                return self._around(Block(call, self.body(body), self.body(inverse)))
            case Partial() | PartialBlock():
                _check_length(node.name, node.context_path or "", *node.hash.values())
                if isinstance(node, PartialBlock):
                    return self._around(replace(node, body=self.body(node.body)))
                return self._around(replace(node, indent=""), node.indent)
        return node

    def _around(self, node: Node, indent: str = "") -> Node:
        """The indent is added here, since its width times the lines must be paid for before it is made."""

        def metered(_args: list[Any], options: HelperOptions) -> str:
            text = str(options.fn())
            self._budget.spend(len(text) + len(indent) * (text.count("\n") + 1))
            return re.sub(r"(?m)^(?!\Z)", indent, text) if indent else text

        return Block(self._register(metered), [node], [])

    def _register(self, helper: HelperFn) -> dict[str, Any]:
        name = f"\0{len(self.helpers)}"
        self.helpers[name] = helper
        return _call(name)


def _check_length(*words: str) -> None:
    if sum(len(word) + 1 for word in words) > MAX_TAG_CHARS:
        raise Invalid(f"a tag of the template is over {MAX_TAG_CHARS:,} characters. Move its text into a config.")


def _defined(word: str) -> str:
    """The library lets a helper's arguments be missing, and Ankaios does not."""
    label = re.sub(r"[\"'\\\[\]]", "", word)
    return f'({_DEFINED} {word} "{label}")'


def _require(value: object, path: object) -> object:
    if value is None:
        raise _undefined(str(path))
    return value


def _show(value: object) -> str:
    match value:
        case list():
            return f"[{', '.join(map(_show, value))}]"
        case dict():
            return "[object]"
        case bool():
            return str(value).lower()
    return str(value)


def _lookup(collection: object, key: object) -> object:
    match collection, key:
        case dict(entries), str():
            return entries.get(key)
        case list(items), int(index) if 0 <= index < len(items):
            return items[index]
    return None


def _ordered(compare: Callable[[Any, Any], bool]) -> Callable[[object, object], bool]:
    def helper(left: object, right: object) -> bool:
        if isinstance(left, str) and isinstance(right, str):
            return compare(left, right)
        numbers = all(isinstance(each, str | int | float) and _NUMBER.fullmatch(str(each)) for each in (left, right))
        return numbers and compare(float(str(left)), float(str(right)))

    return helper


def _helper(name: str, count: int | None, function: Callable[..., object], *, strict: bool = True) -> HelperFn:
    def helper(args: list[Any], _options: HelperOptions) -> object:
        if count is not None and len(args) != count:
            raise ValueError(f"{name} takes {count} argument{'s' * (count > 1)}")
        if strict and any(each is None for each in args):
            raise Invalid(f'an argument of "{name}" in the template is not defined. Check the workload\'s "configs".')
        return function(*args)

    return helper


_HELPERS: dict[str, HelperFn] = {
    "eq": _helper("eq", 2, operator.eq),
    "ne": _helper("ne", 2, operator.ne),
    **{name: _helper(name, 2, _ordered(getattr(operator, name))) for name in ("gt", "lt")},
    "gte": _helper("gte", 2, _ordered(operator.ge)),
    "lte": _helper("lte", 2, _ordered(operator.le)),
    "and": _helper("and", None, lambda *args: all(args), strict=False),
    "or": _helper("or", None, lambda *args: any(args), strict=False),
    "not": _helper("not", 1, operator.not_, strict=False),
    "len": _helper("len", 1, lambda value: len(value) if isinstance(value, str | list | dict) else 0),
    "lookup": _helper("lookup", 2, lambda collection, key: _require(_lookup(collection, key), _show(key))),
    "log": _helper("log", None, lambda *_: "", strict=False),
    _DEFINED: _helper(_DEFINED, 2, _require, strict=False),
    _SHOWN: _helper(_SHOWN, 1, _show),
}
