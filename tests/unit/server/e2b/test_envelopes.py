"""Connect's framing gives the same messages however its bytes are cut, and refuses the rest early."""

import random

import pytest

from berth.model.errors import Invalid
from berth.server.e2b.envd.envelopes import MAX_MESSAGE_BYTES, Unpacker, envelope


def unpack(pieces):
    unpacker, messages = Unpacker(), []
    for piece in pieces:
        unpacker.feed(piece)
        messages += iter(unpacker.take, None)
    unpacker.finish()
    return messages


def cut(data, rng):
    ends = sorted(rng.randint(0, len(data)) for _ in range(rng.randrange(12)))
    return [data[start:end] for start, end in zip([0, *ends], [*ends, len(data)], strict=True)]


@pytest.mark.parametrize("seed", range(5))
def test_messages_come_out_whole_and_a_stream_that_stops_within_one_is_refused(seed):
    rng = random.Random(seed)
    for _ in range(200):
        messages = [rng.randbytes(rng.choice([0, 1, 5, 300, 70_000])) for _ in range(rng.randrange(5))]
        stream = b"".join(map(envelope, messages))
        assert unpack(cut(stream, rng)) == messages
        last = envelope(rng.randbytes(rng.randrange(10)))
        with pytest.raises(Invalid, match="middle"):
            unpack(cut(stream + last[: rng.randrange(1, len(last))], rng))


@pytest.mark.parametrize(
    ("head", "words"),
    [(b"\1\0\0\0\1", "compressed"), (b"\2\0\0\0\1", "flags"), (b'{"a":', "flags"), (b"\0\1\0\0\1", "16 MiB")],
)
def test_a_bad_envelope_is_refused_by_its_head_after_the_good_ones_before_it(head, words):
    (unpacker := Unpacker()).feed(envelope(b"good") + head)
    assert unpacker.take() == b"good"
    with pytest.raises(Invalid, match=words):
        unpacker.take()


def test_a_message_may_be_as_large_as_the_limit():
    assert unpack([envelope(message := bytes(MAX_MESSAGE_BYTES))]) == [message]
