"""Locks by name, for requests that look and then act. One exists only while it is held or waited for."""

import asyncio
from collections.abc import Hashable
from weakref import WeakValueDictionary

_locks = WeakValueDictionary[Hashable, asyncio.Lock]()


def turn_at(*name: Hashable) -> asyncio.Lock:
    return _locks.setdefault(name, asyncio.Lock())
