"""What a session takes from the other end, frame by frame."""

import math
import random
from contextlib import suppress

import pytest
from h2.events import DataReceived, RequestReceived
from h2.exceptions import DenialOfServiceError, FrameTooLargeError, ProtocolError
from h2.settings import SettingCodes
from hpack import Encoder
from hyperframe.frame import (
    ContinuationFrame,
    DataFrame,
    HeadersFrame,
    PingFrame,
    PriorityFrame,
    RstStreamFrame,
    SettingsFrame,
    WindowUpdateFrame,
)

from berth.router.downstream.http2.session import Session
from berth.router.limits import Limits
from tests.unit.router.http2 import fields

PING = PingFrame(opaque_data=bytes(8))


def request(number, *others):
    return HeadersFrame(number, Encoder().encode(fields("POST", "/", *others)), flags=["END_HEADERS"])


def give(session, *frames):
    session.feed(b"".join(frame if isinstance(frame, bytes) else frame.serialize() for frame in frames))
    return list(session.events(math.inf))


def with_one_stream(**bounds):
    session = Session(Limits(resets=10, **{"resets_per_s": 0} | bounds), client=False)
    give(session, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", SettingsFrame(), request(1))
    return session


@pytest.mark.parametrize(
    "frames",
    [
        lambda _: [PING],
        lambda _: [SettingsFrame()],
        lambda _: [SettingsFrame(flags=["ACK"])],
        lambda _: [DataFrame(1)],
        lambda _: [b"\0\0\0\xee\0\0\0\0\0"],
        lambda _: [b"\0\0\2\x0c\0\0\0\0\0\0\0"],
        lambda number: [PriorityFrame(number)],
        lambda number: [RstStreamFrame(number)],
        lambda number: [request(number), RstStreamFrame(number)],
        lambda number: [request(number, ("Upper", "case"))],
        lambda number: [request(number), WindowUpdateFrame(number, 2**31 - 1)],
    ],
)
def test_a_few_are_taken_and_a_flood_is_not(frames):
    session = with_one_stream()
    give(session, *(frame for number in range(3, 13, 2) for frame in frames(number)))
    with pytest.raises(DenialOfServiceError):
        give(session, *(frame for number in range(13, 33, 2) for frame in frames(number)))


def test_a_ping_for_each_piece_of_a_response_is_no_flood():
    session = with_one_stream()
    session.send_head(1, [(b":status", b"200")])
    for _ in range(100):
        session.write(1, b"piece")
        give(session, PING)
        assert session.output().endswith(b"piece")


def test_answers_to_slow_pings_do_not_pile_up():
    session = with_one_stream(resets_per_s=10**12)
    for _ in range(3):
        give(session, *[PING] * 9)
        session.output()
    with pytest.raises(DenialOfServiceError):
        give(session, *[PING] * 11)


@pytest.mark.parametrize(
    ("frames", "error"),
    [
        ([b"\xff\xff\xff\0\0\0\0\0\1"], FrameTooLargeError),
        ([HeadersFrame(3), *[ContinuationFrame(3, bytes(2**14))] * 5], DenialOfServiceError),
        ([HeadersFrame(3), *[ContinuationFrame(3)] * 64], ProtocolError),
        ([HeadersFrame(3, b"\x20\x3f\x01\x20", flags=["END_HEADERS"])], DenialOfServiceError),
        ([HeadersFrame(1, b"\xff\x7f", flags=["END_HEADERS", "END_STREAM"])], ProtocolError),
        ([DataFrame(1, bytes(2**14))] * 4, ProtocolError),
    ],
)
def test_what_is_too_large_or_cannot_be_decoded_ends_the_connection(frames, error):
    with pytest.raises(error):
        give(with_one_stream(), *frames)


def test_settings_cannot_make_it_keep_more():
    session = with_one_stream()
    known = len(session.remote_settings)
    give(session, SettingsFrame(settings={SettingCodes.HEADER_TABLE_SIZE: 2**30, **dict.fromkeys(range(20, 200), 1)}))
    assert (session.encoder.header_table_size, len(session.remote_settings)) == (4096, known)
    give(session, SettingsFrame(settings={SettingCodes.HEADER_TABLE_SIZE: 0}))
    assert session.encoder.header_table_size == 0


def test_padding_uses_up_no_window_for_good():
    session, padded = with_one_stream(streams=1), DataFrame(1, b"x", flags=["PADDED"], pad_length=255)
    for _ in range(25):
        assert [type(event) for event in give(session, *[padded] * 100)] == [DataReceived] * 100
        session.grant(1, 2**16)


def test_one_frame_is_handled_when_time_is_up():
    session = with_one_stream()
    session.feed(request(3).serialize() + request(5).serialize())
    assert ([type(event) for event in session.events(0)], session.has_frame) == ([RequestReceived], True)


def test_damaged_frames_raise_nothing_but_a_protocol_error():
    rng, survived = random.Random(9113), 0
    frames = [request(3, ("content-length", "2")), DataFrame(3, b"ok", flags=["END_STREAM"]), PING, RstStreamFrame(1)]
    frames += [
        SettingsFrame(settings={4: 9}),
        WindowUpdateFrame(1, 5),
        PriorityFrame(3),
        request(1),
        DataFrame(1, b"a"),
    ]
    for _ in range(1500):
        session = with_one_stream()
        with suppress(ProtocolError):
            for frame in rng.sample(frames, 5):
                data = bytearray(frame.serialize())
                data[rng.randrange(2, len(data))] ^= rng.choice([0, 0, 1, 2, 4, 8, 32, 128])
                give(session, bytes(data))
                session.write(1, b"more than nine bytes")
                session.grant(1, 2**18)
                session.output()
            survived += 1
    assert survived > 100
