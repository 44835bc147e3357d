"""The grammar, and the errors for text that does not follow it."""

import re
from functools import cache
from typing import Any

from lark import Lark, Token, Tree, UnexpectedInput

from berth.model.errors import Invalid

MAX_QUERY_CHARS = 4096

Node = Tree[Token]

# A word is a keyword only where one may stand, so a field may be called `sample` or `limit`.
_GRAMMAR = r"""
query: _SELECT selection [source] [where] [sample]
selection: STAR | column ("," column)*
column: operand [_AS (STRING | NAME)]
source: _FROM NAME
where: _WHERE any
sample: _SAMPLE OBJECT

?any: all (_OR all)*
?all: test (_AND test)*
?test: _NOT test -> negation
     | "(" any ")"
     | operand COMPARATOR operand -> comparison
     | operand _MATCHES PATTERN -> match
     | operand _IS _NULL -> absent
     | operand _IS _NOT _NULL -> present
     | BOOLEAN -> constant

?operand: NAME -> field
        | NAME ("[" (STRING | NUMBER | STAR) "]")+ -> field
        | (STRING | NUMBER | BOOLEAN) -> literal
        | _NULL -> literal

_SELECT.2: /select(?![\w.$@-])/i
_AS.2: /as(?![\w.$@-])/i
_FROM.2: /from(?![\w.$@-])/i
_WHERE.2: /where(?![\w.$@-])/i
_SAMPLE.2: /sample(?![\w.$@-])/i
_OR.2: /or(?![\w.$@-])|\|\|/i
_AND.2: /and(?![\w.$@-])|&&/i
_NOT.2: /not(?![\w.$@-])|!(?!=)/i
_IS.2: /is(?![\w.$@-])/i
_NULL.2: /null(?![\w.$@-])/i
BOOLEAN.2: /(true|false)(?![\w.$@-])/i
_MATCHES.2: "==~"
COMPARATOR: /==?(?![=~+])|!=|<>|<=?|>=?/
STAR: "*"
NAME: /(?!\d)[\w$@][\w.$@-]*/
NUMBER: /-?[0-9]{1,40}(\.[0-9]{1,40})?([eE][+-]?[0-9]{1,2})?(?![\w.])/
STRING: /"([^"\\]|\\.)*"|'([^'\\]|\\.)*'/s
PATTERN: /\/([^\/\\]|\\.)*\//s
OBJECT: /\{[^{}]*\}/
%ignore /\s+/
"""

_WANTED = {
    "NAME": "a name",
    "STRING": "text in quotes",
    "NUMBER": "a number",
    "STAR": '"*"',
    "COMPARATOR": "a comparison such as ==",
    "_MATCHES": "==~",
    "PATTERN": "a regular expression between slashes",
    "OBJECT": 'JSON such as {"strategy": "RANDOM", "threshold": 100}',
    "LPAR": '"("',
    "RPAR": '")"',
    "RSQB": '"]"',
    "COMMA": '","',
    **{f"_{word}": word for word in ("SELECT", "FROM", "WHERE", "AND", "OR", "IS", "NULL", "SAMPLE")},
    "$END": "the end",
}
_AGGREGATE_CLAUSE = re.compile(r"(window|group\s+by|order\s+by|having|limit|join|anomaly)\b", re.IGNORECASE)
_LAST_WORD = re.compile(r"(?<![\w.$@-])\w+(?=\s*\Z)")
_AGGREGATES = re.compile(r"count|sum|min|max|average|avg|list|p[0-9]+", re.IGNORECASE)
_ESCAPE = re.compile(r"""\\(["'\\nrt])""")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t"}


class BadQuery(Invalid):
    """`position` counts characters from 0; `line` and `column` count from 1."""

    def __init__(self, message: str, text: str, position: int) -> None:
        super().__init__(message)
        self.position = position
        self.line = text.count("\n", 0, position) + 1
        self.column = position - text.rfind("\n", 0, position)


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, start="query", parser="lalr", propagate_positions=True)


def parse(text: str) -> Node:
    if len(text) > MAX_QUERY_CHARS:
        raise BadQuery(f"The query is over {MAX_QUERY_CHARS} characters long. Shorten it.", text, MAX_QUERY_CHARS)
    if stray := re.search("[\ud800-\udfff]", text):
        raise BadQuery("The query is not UTF-8 here. Encode it so.", text, stray.start())
    parser: Any = _parser().parse_interactive(text)
    try:
        tree: Node = parser.resume_parse()
    except UnexpectedInput as error:
        ended = getattr(getattr(error, "token", None), "type", None) == "$END"
        raise _bad_query(text, len(text) if ended else error.pos_in_stream or 0, parser.accepts()) from None
    return tree


def _bad_query(text: str, position: int, accepted: set[str]) -> BadQuery:
    rest, before = text[position:], _LAST_WORD.search(text, 0, position)
    if clause := _AGGREGATE_CLAUSE.match(rest):
        return _not_a_filter(" ".join(clause[0].split()), text, position)
    if before and (before[0].lower() == "distinct" or (rest.startswith("(") and _AGGREGATES.fullmatch(before[0]))):
        return _not_a_filter(before[0], text, before.start())
    if rest.startswith(('"', "'")) and "STRING" in accepted:
        return BadQuery("This text has no closing quote. Add one.", text, position)
    accepted -= {"_NULL"} if "NAME" in accepted else set()
    *others, last = [words for terminal, words in _WANTED.items() if terminal in accepted] or ["something else"]
    found = repr(rest.split()[0][:40]) if rest.strip() else "the end"
    return BadQuery(f"Expected {', '.join(others)}{' or ' * bool(others)}{last}, but found {found}.", text, position)


def _not_a_filter(word: str, text: str, position: int) -> BadQuery:
    cause = f"{word.upper()} works on many events, and a query sees one at a time"
    return BadQuery(f"{cause}. Do that in the pipeline; here use SELECT, WHERE and SAMPLE.", text, position)


def branches(node: Node) -> list[Node]:
    return [child for child in node.children if isinstance(child, Tree)]


def tokens(node: Node) -> list[Token]:
    return [child for child in node.children if isinstance(child, Token)]


def unquoted(token: Token) -> str:
    if token.type != "STRING":
        return str(token)
    return _ESCAPE.sub(lambda escape: _ESCAPED.get(escape[1], escape[1]), token[1:-1])
