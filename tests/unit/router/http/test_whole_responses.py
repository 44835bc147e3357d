"""The quick way through a response gives what the general one does, or stands aside."""

import random

from berth.router.http.heads import ResponseHead, whole_response
from berth.router.http.syntax import head_length

USUAL = [b"Server: a b", b"Content-Type: text/plain", b"Connection: keep-alive", b"Tea: 1", b"Upgrade-Soon: no"]
OTHERS = [b"CONTENT-LENGTH: 2", b"content-length: 02", b"connection: close", b"Connection: keep-alive, Server"]
OTHERS += [b"Transfer-Encoding: chunked", b"tE: x", b"KEEP-alive: 5", b"Proxy-Connection: x", b"Upgrade: x", b"A:b "]


def test_whole_response_agrees_with_the_head():
    rng, taken = random.Random(9112), 0
    for _ in range(8000):
        fields = [b"Content-Length: 2", *rng.sample(USUAL, rng.randint(0, 4)), *rng.sample(OTHERS, rng.random() < 0.3)]
        rng.shuffle(fields)
        start = rng.choices(
            [b"HTTP/1.1 200 OK", b"HTTP/1.1 204 ", b"HTTP/1.0 200 OK", b"HTTP/1.1 404 No"], [9, 1, 1, 1]
        )
        data = bytearray(b"\r\n".join([*start, *fields, b"", rng.choice([b"ok", b"ok", b"o", b"ok!"])]))
        if rng.random() < 0.3:
            data[rng.randrange(len(data))] = rng.choice(b"\r\n\0 \t:0a\xff")
        if whole := whole_response(data := bytes(data), 120):
            taken += 1
            head = ResponseHead(data[: (length := head_length(data, 120))])
            assert whole == (head.forwarded(), data[length:])
            body = head.body()
            assert (head.keep_alive, body.read(whole[1]), body.done) == (True, (whole[1], b""), True)
    assert taken > 1000
