"""The filter part of MQL, in which a subscriber says which events it wants and which of their fields.

`syntax` parses, `conditions` and `sampling` turn the clauses into closures, and `query` joins them.
"""

from berth.stream.mql.query import Query, compile_query
from berth.stream.mql.syntax import BadQuery

__all__ = ["BadQuery", "Query", "compile_query"]
