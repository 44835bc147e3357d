"""Many rows as one parameter of a PostgreSQL statement: a JSON array of arrays.

The driver takes far longer over a parameter, in Python, than the database takes to unpack it. And a statement whose
text does not depend on the number of rows is parsed and prepared only once.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from sqlalchemy import ColumnElement

MAX_ARRAY_BYTES = 16 * 2**20
"""Unless it has only one row. PostgreSQL's own limit is 256 MiB."""
SOURCE = "jsonb_array_elements(%s::jsonb) AS given"

_TYPES = {str: "text", bool: "boolean", int: "bigint", float: "float8"}
_encode = msgspec.json.Encoder().encode


def values(columns: Iterable[ColumnElement[Any]]) -> list[str]:
    """An expression for each of these columns of a row of `SOURCE`."""
    return [f"(given->>{index})::{_TYPES[column.type.python_type]}" for index, column in enumerate(columns)]


def arrays(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    array = _encode(rows)
    if len(array) > MAX_ARRAY_BYTES and (half := len(rows) // 2):
        del array
        yield from arrays(rows[:half])
        yield from arrays(rows[half:])
    elif b"\\u000" in array:
        yield _encode([[escape(each) if isinstance(each, str) else each for each in row] for row in rows]).decode()
    else:
        yield array.decode()


def escape(text: str) -> str:
    """PostgreSQL's text cannot hold NUL. This escape keeps the order of bytes, and changes no JSON."""
    return text.replace("\x01", "\x01\x02").replace("\x00", "\x01\x01")


def unescape(text: str) -> str:
    return text.replace("\x01\x01", "\x00").replace("\x01\x02", "\x01") if "\x01" in text else text
