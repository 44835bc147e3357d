"""Which worker owns a key. Every process gives the same answer, which Python's own `hash` does not."""

from collections.abc import Hashable
from functools import lru_cache

import msgspec
from xxhash import xxh3_64_intdigest


@lru_cache(maxsize=2**14)
def owner(key: Hashable, workers: int) -> int:
    """Lamping and Veach's jump consistent hash: a new worker takes an even share, and no other key moves."""
    state = xxh3_64_intdigest(msgspec.msgpack.encode(_canonical(key)))
    index, jump = 0, 0
    while jump < workers:
        index = jump
        state = (state * 2862933555777941757 + 1) % 2**64
        jump = ((index + 1) << 31) // ((state >> 33) + 1)
    return index


def restored(key: object) -> Hashable:
    """A key as it was before it travelled, which turns tuples into lists."""
    return tuple(map(restored, key)) if isinstance(key, list) else key


def _canonical(key: object) -> object:
    """1, 1.0 and True are one key to a dict, so they must have one owner."""
    match key:
        case None | str() | bytes():
            return key
        case int():
            return int(key)
        case float() if key == key:
            return int(key) if key.is_integer() and -(2**63) <= key < 2**64 else key
        case tuple():
            return [_canonical(part) for part in key]
    raise TypeError(f"{key!r:.80} cannot be a key. Use text, bytes, a number, None or a tuple of those.")
