"""A head that is recognised as a repeat comes out just as it would if it were parsed."""

from hypothesis import given, settings
from hypothesis import strategies as st

from berth.router.http.heads import RequestHead, head_length

LIMIT = 90
TAIL = b" HTTP/1.1\r\nHost: a.b\r\nA: b\r\n\r\n"

methods = st.sampled_from([b"GET ", b"GET ", b"POST ", b"GET  "])
targets = st.text(st.characters(max_codepoint=255), max_size=70).map(lambda text: b"/" + text.encode("latin-1"))
plain_targets = st.from_regex(rb"/[!-~]{0,70}", fullmatch=True)
tails = st.sampled_from([TAIL, TAIL, TAIL + b"next", TAIL[:-1], TAIL[:-2] + b"Content-Length: 1\r\n\r\n"])


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(
    st.sampled_from([b"GET /", b"GET  /", b"GET http://c.d/", b"OPTIONS *"]), methods, targets | plain_targets, tails
)
def test_repeat_is_what_a_parse_would_give(start, method, target, tail):
    first, data = RequestHead(start + TAIL, b"client"), method + target + tail
    if repeat := first.repeated(data, LIMIT):
        length = head_length(data, LIMIT)
        parsed = RequestHead(data[:length], b"client")
        assert (repeat, first.host) == ((parsed.forwarded, length), parsed.host)


def test_same_fields_with_another_target_are_a_repeat():
    forwarded, _ = RequestHead(b"GET /a" + TAIL, b"client").repeated(b"GET /b?c" + TAIL, LIMIT)
    assert forwarded.startswith(b"GET /b?c HTTP/1.1\r\nHost: a.b\r\n")
