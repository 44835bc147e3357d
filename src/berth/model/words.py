"""Words as a Dockerfile has them: with quotes, backslashes and variables, but no other part of a shell."""

import re
from collections.abc import Mapping

from berth.model.errors import Invalid

MAX_CHARS = 128 * 1024 - 1
"""Of an expanded word. Linux passes a program none that is longer."""
MAX_NESTING = 16

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*|[0-9]+")
_OPERATOR = re.compile(r":?[-+?]|}")
_WORD = re.compile(r"""(?:\$\{[^{}]*\}|[^\s'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+|(\S)""", re.DOTALL)


def split(text: str) -> list[str]:
    """The words stay as they were written."""
    found = list(_WORD.finditer(text))
    if any(match[1] for match in found):
        raise Invalid("a quote is not closed.")
    return [match[0] for match in found]


def literal(text: str) -> str:
    """A word that stands for exactly this."""
    return "'" + text.replace("'", "'\\''") + "'"


def with_variables(text: str) -> str:
    """A word in which only variables are special."""
    return '"' + re.sub(r'"|\\(?!\$)', r"\\\g<0>", text) + '"'


def expand(word: str, variables: Mapping[str, str]) -> str:
    return _Expansion(word, variables).until("")


class _Expansion:
    def __init__(self, word: str, variables: Mapping[str, str]) -> None:
        self._word, self._variables, self._at, self._depth = word, variables, 0, 0

    def until(self, end: str) -> str:
        """Passes `end`. The empty one is the word's."""
        text = ""
        while (char := self._take()) != end:
            if not char:
                raise Invalid(f"{'a quote' if end != '}' else 'a brace'} is not closed in {self._word[:80]}.")
            if char == "\\" and end != "'":
                following = self._take()
                text += following if end != '"' or following in '"$\\' else char + following
            elif char == "$" and end != "'":
                text += self._variable()
            else:
                text += self.until(char) if char in "'\"" and end in ("", "}") else char
            if len(text) > MAX_CHARS:
                raise Invalid(f"{self._word[:80]} stands for more than {MAX_CHARS:,} characters.")
        return text

    def _take(self) -> str:
        self._at += 1
        return self._word[self._at - 1 : self._at]

    def _match(self, pattern: re.Pattern[str]) -> str:
        if match := pattern.match(self._word, self._at):
            self._at = match.end()
        return match[0] if match else ""

    def _variable(self) -> str:
        if not self._word.startswith("{", self._at):
            return self._variables.get(name, "") if (name := self._match(_NAME)) else "$"
        self._at, self._depth = self._at + 1, self._depth + 1
        name, operator = self._match(_NAME), self._match(_OPERATOR)
        if not (name and operator) or self._depth > MAX_NESTING:
            forms = "${NAME}, ${NAME:-default}, ${NAME:+other} or ${NAME:?message}"
            raise Invalid(f"{self._word[:80]} has a substitution that is not supported. Write {forms}.")
        other, value = "" if operator == "}" else self.until("}"), self._variables.get(name)
        self._depth -= 1
        is_set = bool(value) if operator.startswith(":") else value is not None
        if operator.endswith("?") and not is_set:
            raise Invalid(f"{name} is not set: {other or 'it is required'}.")
        if operator.endswith("+"):
            return other if is_set else ""
        return value or "" if is_set else other
