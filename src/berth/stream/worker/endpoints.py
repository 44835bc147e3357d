"""A worker's HTTP endpoints: heartbeats and, in the last stage, subscribers and pushed events."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from urllib.parse import parse_qs

from msgspec import Struct

from berth.model.api.streams import Figures
from berth.model.names import HEARTBEAT_PATH
from berth.router.errors import HttpError
from berth.stream.events import codec
from berth.stream.events.codec import BATCH_EVENTS
from berth.stream.events.stats import Stats
from berth.stream.worker.http import HttpCall
from berth.stream.worker.subscribers.subscribers import Subscribers
from berth.stream.worker.transport.sender import Sender


class Endpoints(Struct):
    figures: Callable[[], Figures | None]
    """Gives None while the user's code is stuck."""
    serving: Callable[[], Awaitable[bool]]
    subscribers: Subscribers | None
    to_source: Sender | None
    stats: Stats

    async def handle(self, call: HttpCall) -> None:
        path, _, query = call.head.target.decode(errors="replace").partition("?")
        match call.method, path:
            # Figures hold a traceback, which is for the node and not for whoever can reach a router.
            case "GET", _ if path == HEARTBEAT_PATH and call.head.provenance is None:
                await self._heartbeat(call)
            case "GET", "/" if self.subscribers:
                await self._require_serving()
                fields = parse_qs(query)
                await self.subscribers.serve(call, next(iter(fields.get("query") or fields.get("mql", [])), None))
            case "POST", "/events" if self.to_source:
                await self._require_serving()
                await self._push(call, self.to_source)
            case "POST", "/events":
                raise HttpError(404, "NoSuchPath", "This stream takes no events. Begin its pipeline with `pushed()`.")
            case _:
                raise HttpError(404, "NoSuchPath", "A stream answers `GET /?query=...` and `POST /events`.")

    async def _require_serving(self) -> None:
        if not await self.serving():
            raise HttpError(503, "NotServing", "This worker is starting or stopping, and has taken nothing. Try again.")

    async def _heartbeat(self, call: HttpCall) -> None:
        if (figures := self.figures()) is None:
            raise HttpError(503, "Stuck", "The pipeline's code has not come back from an event.")
        await call.respond(HTTPStatus.OK, figures)

    async def _push(self, call: HttpCall, sender: Sender) -> None:
        faults = Stats()
        events = codec.from_json(bytes(call.body), faults)
        slices = (events[start : start + BATCH_EVENTS] for start in range(0, len(events), BATCH_EVENTS))
        batches = [batch for part in slices for batch in codec.pack([(None, 0, part)], faults)]
        offered = sum(batch.events for batch in batches)
        accepted = sum(batch.events for batch in batches if batch.events and sender.offer(batch))
        malformed = faults.counters.malformed + len(events) - offered
        self.stats.count("malformed", malformed)
        tally = {"accepted": accepted, "dropped": offered - accepted, "malformed": malformed}
        await call.respond(HTTPStatus.ACCEPTED, tally)
