"""Any bytes are a stream of envd's requests or `Invalid`, the same in one piece as in several.

python -m tests.fuzz.fuzz_connect -max_total_time=600
"""

import atheris

from berth.model.errors import Invalid
from berth.server.e2b.envd import filesystem, processes
from berth.server.e2b.envd.connect import decode
from berth.server.e2b.envd.envelopes import Unpacker, envelope
from tests.fuzz.running import fuzz

for function in (Unpacker.take, Unpacker.finish, decode):  # Their imports are the whole server.
    atheris.instrument_func(function)

SHAPES = [processes.Start, processes.Selected, processes.InputEvent, filesystem.Watch]
SEEDS = [
    b"\0" + envelope(b'{"process":{"cmd":"sh","args":["-l"],"envs":{"A":"b"}},"pty":{"size":{"cols":80}},"tag":"t"}'),
    b"\5" + envelope(b'{"process":{"pid":7}}'),
    b"\2" + envelope(b'{"start":{"process":{"tag":"t"}}}') + envelope(b'{"data":{"input":{"stdin":"aGk="}}}'),
    b"\7" + envelope(b'{"path":"a","recursive":true,"includeEntry":true}'),
]


def read(stream, shape, step):
    unpacker, outcome = Unpacker(), []
    try:
        for start in range(0, len(stream), step):
            unpacker.feed(stream[start : start + step])
            for message in iter(unpacker.take, None):
                outcome.append(decode(message, shape))
        unpacker.finish()
    except Invalid as error:
        outcome.append(error.message)
    return outcome


def check(data):
    choice, stream = int.from_bytes(data[:1]), data[1:]
    shape = SHAPES[choice % len(SHAPES)]
    assert read(stream, shape, 1 + choice // len(SHAPES)) == read(stream, shape, 1 + len(stream))


if __name__ == "__main__":
    fuzz(check, SEEDS)
