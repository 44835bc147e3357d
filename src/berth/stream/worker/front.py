"""What a worker answers over HTTP: heartbeats and, in the last stage, subscribers and pushed events."""

from collections.abc import Awaitable, Callable
from urllib.parse import parse_qs

import msgspec

from berth.model.api.streams import Figures
from berth.model.spec.specs import Heartbeat
from berth.stream.processing import codec
from berth.stream.processing.codec import BATCH_EVENTS
from berth.stream.processing.ledger import Ledger
from berth.stream.worker.http import Exchange, Refusal
from berth.stream.worker.subscribers.subscribers import Audience
from berth.stream.worker.transport.sender import Outlet

_HEARTBEAT = Heartbeat().http


class Front:
    def __init__(
        self,
        *,
        figures: Callable[[], Figures | None],
        serving: Callable[[], Awaitable[bool]],
        audience: Audience | None,
        to_source: Outlet | None,
        ledger: Ledger,
    ) -> None:
        """`figures` gives None while the user's code is stuck."""
        self._figures, self._serving = figures, serving
        self._audience, self._to_source, self._ledger = audience, to_source, ledger

    async def handle(self, exchange: Exchange) -> None:
        path, _, query = exchange.target.partition("?")
        match exchange.method, path:
            # Figures hold a traceback, which is for the node and not for whoever can reach a router.
            case "GET", _ if path == _HEARTBEAT and b"x-forwarded-for" not in exchange.headers:
                await self._heartbeat(exchange)
            case "GET", "/" if self._audience is not None:
                await self._require_serving()
                fields = parse_qs(query)
                await self._audience.serve(exchange, next(iter(fields.get("query") or fields.get("mql", [])), None))
            case "POST", "/events" if self._to_source:
                await self._require_serving()
                await self._push(exchange, self._to_source)
            case "POST", "/events":
                raise Refusal(404, "NoSuchPath", "This stream takes no events. Begin its pipeline with `pushed()`.")
            case _:
                raise Refusal(404, "NoSuchPath", "A stream answers `GET /?query=...` and `POST /events`.")

    async def _require_serving(self) -> None:
        if not await self._serving():
            raise Refusal(503, "NotServing", "This worker is starting or stopping, and has taken nothing. Try again.")

    async def _heartbeat(self, exchange: Exchange) -> None:
        if (figures := self._figures()) is None:
            raise Refusal(503, "Stuck", "The pipeline's code has not come back from an event.")
        await exchange.answer(200, msgspec.json.encode(figures))

    async def _push(self, exchange: Exchange, outlet: Outlet) -> None:
        faults = Ledger()
        events = codec.from_json(bytes(exchange.body), faults)
        batches = (events[start : start + BATCH_EVENTS] for start in range(0, len(events), BATCH_EVENTS))
        parcels = [parcel for batch in batches for parcel in codec.pack([(None, 0, batch)], faults)]
        offered = sum(parcel.events for parcel in parcels)
        accepted = sum(parcel.events for parcel in parcels if parcel.events and outlet.offer(parcel))
        malformed = faults.counters.malformed + len(events) - offered
        self._ledger.count("malformed", malformed)
        tally = {"accepted": accepted, "dropped": offered - accepted, "malformed": malformed}
        await exchange.answer(202, msgspec.json.encode(tally))
