"""An HTTP/2 client that a test drives frame by frame. It checks nothing that it sends."""

import asyncio
import json
from collections import defaultdict
from dataclasses import dataclass, field

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection

from tests.unit.router.rig import HOST, until

_ANYTHING_GOES = H2Configuration(validate_outbound_headers=False, normalize_outbound_headers=False)


def fields(method="GET", path="/", *others, host=HOST):
    return [(":method", method), (":scheme", "http"), (":authority", f"{host}.localhost"), (":path", path), *others]


@dataclass
class Answer:
    informational: list = field(default_factory=list)
    fields: dict = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    trailers: dict = field(default_factory=dict)
    ended: bool = False
    reset: int | None = None

    @property
    def status(self):
        return int(self.fields[":status"])

    @property
    def error(self):
        return self.status, json.loads(self.body)["reason"]


class Http2Client:
    def __init__(self, peer, window):
        self.peer, self.session = peer, H2Connection(_ANYTHING_GOES)
        self.answers = defaultdict(Answer)
        self.unread = set()
        """Streams whose windows it does not open."""
        self.goaway, self.closed = None, False
        self.session.initiate_connection()
        self.session.increment_flow_control_window(window)
        self.flush()
        self.reading = asyncio.create_task(self._read())

    @classmethod
    async def of(cls, rig, peer=None, window=2**30):
        client = cls(peer or await rig.client(), window)
        rig.callback(client.reading.cancel)
        return client

    def flush(self):
        self.peer.send(self.session.data_to_send())

    def open(self, *request, end=True, host=HOST):
        stream = self.session.get_next_available_stream_id()
        self.session.send_headers(stream, fields(*request, host=host), end_stream=end)
        self.flush()
        return stream

    def send(self, stream, data, end=False):
        self.session.send_data(stream, data, end_stream=end)
        self.flush()

    async def upload(self, stream, data):
        for at in range(0, len(data), 2**14):
            await until(lambda: self.session.local_flow_control_window(stream) >= 2**14)
            self.send(stream, data[at : at + 2**14])

    async def flood(self, stream, most=256 * 2**20):
        """Send until the window stays shut, and return how much that was."""
        for sent in range(0, most, 2**14):
            try:
                await asyncio.wait_for(self.upload(stream, bytes(2**14)), 0.2)
            except TimeoutError:
                return sent
        return most

    def cancel(self, stream):
        self.session.reset_stream(stream, 8)
        self.flush()

    async def answer(self, stream):
        answer = self.answers[stream]
        await until(lambda: answer.ended or answer.reset is not None or self.closed)
        return answer

    async def _read(self):
        try:
            while data := await self.peer.reader.read(2**16):
                for event in self.session.receive_data(data):
                    self._note(event)
                self.flush()
        except ConnectionError:
            pass
        self.closed = True

    def _note(self, event):
        answer = self.answers[getattr(event, "stream_id", 0)]
        named = {name.decode(): value.decode() for name, value in getattr(event, "headers", ())}
        match event:
            case events.InformationalResponseReceived():
                answer.informational.append(int(named[":status"]))
            case events.ResponseReceived():
                answer.fields = named
            case events.TrailersReceived():
                answer.trailers = named
            case events.DataReceived():
                answer.body += event.data
                if event.stream_id not in self.unread:
                    self.session.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            case events.StreamEnded():
                answer.ended = True
            case events.StreamReset():
                answer.reset = event.error_code
            case events.ConnectionTerminated():
                self.goaway = event.error_code
