"""Every bound that the router keeps. docs/reference/router.md says what happens at each."""

from msgspec import Struct

from berth.model.timeouts import stretched
from berth.net.descriptors import connection_budget


class Limits(Struct, frozen=True, kw_only=True):
    wait_s: float = stretched(30.0)
    """From a request's arrival until it is delivered, through any number of routes."""
    waiting_per_host: int = 1024
    waiting: int = 4096
    """Over all hosts, beyond the first for each. Requests for a held route are exempt."""
    waiting_hosts: int = 2048
    refused_s: float = 3.0
    """How long programs may refuse a request's connection before it is given up."""
    booting_s: float = stretched(20.0)
    """How much longer, for an actor that has just booted and has no probe to say when it listens. Within `wait_s`."""
    connect_s: float = stretched(0.5)
    """How long a request waits for a route's connection, if another route could take it."""
    ejected_s: float = 2.0
    """How long a route that gave none is ejected. Below `refused_s`, so that each gets a second chance."""

    connections: int = 10_000
    """From clients, and as many from peers; and requests in all, of which each namespace has a share."""
    head_bytes: int = 32 * 1024
    """Of a request's or a response's head; also how far a client is read ahead of its upstream."""
    head_s: float = stretched(10.0)
    keep_alive_s: float = 75.0
    stall_s: float = stretched(60.0)
    """How long a client may leave its own body unsent, or its answer unread."""
    linger_s: float = 5.0
    """How long input is discarded after a last answer, which closing at once could destroy with a reset."""

    interpreter_calls: int = 256
    """Those of E2B's clients that pass through to the server. Each namespace has a share."""

    handshakes: int = 1024
    """TLS handshakes of clients under way. Each must end within `head_s`."""
    streams: int = 128
    """On one HTTP/2 connection."""
    window_bytes: int = 256 * 1024
    """How far one end of a stream may send ahead of the other. A request that waits has HTTP/2's first 64 KiB."""
    resets: int = 1000
    """Streams that a client may cancel in one burst. It may send as many frames that serve no stream."""
    resets_per_s: int = 100

    pooled: int = 256
    """Idle connections to one attempt, or one peer."""
    pooled_s: float = 1.5
    """Shorter than the keep-alive of common servers, so that they seldom close one as it is being reused."""

    handshake_s: float = stretched(5.0)
    """For a connection between routers to be made, or to come free after its request."""
    peer_silence_s: float = stretched(10.0)
    """How long a peer may send nothing, not even a heartbeat, before it is taken for dead."""
    peer_pooled_s: float = 30.0
    misdirected_s: float = 0.25
    """How long an endpoint to which a request was misdirected stays out of use, even if it is named again."""


def for_this_process() -> Limits:
    return Limits(connections=min(Limits().connections, connection_budget()))
