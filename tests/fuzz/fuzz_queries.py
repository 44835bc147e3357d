"""Any text is a query or a `BadQuery`, and a query never raises.

python -m tests.fuzz.fuzz_queries -max_total_time=600
"""

import atheris

from tests.fuzz.running import fuzz

with atheris.instrument_imports(include=["berth.stream.mql"]):
    from berth.stream.mql import BadQuery, compile_query

SEEDS = [
    b"select * from stream where status >= 500 and (path ==~ /a.*b/ or user != null)",
    b'select e["a"]["b"], e["list"][*]["id"] as ids, status where e["list"][0]["id"] <> -1.5e3',
    b'select * from stream sample {"strategy": "STICKY", "keys": ["user"], "threshold": 200, "factor": 10000}',
]
EVENTS = [{"status": 503, "path": "/ab", "user": None, "a": {"b": 1.5}, "list": [{"id": 1}, "x"]}, [], "text", None]


def check(data):
    try:
        query = compile_query(data.decode(errors="surrogateescape"))
    except BadQuery:
        return
    for event in EVENTS:
        query(event)


if __name__ == "__main__":
    fuzz(check, SEEDS)
