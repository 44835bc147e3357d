"""What the driver needs to know about a program."""

import asyncio
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

import aiohttp

from tests.e2e.harness.waiting import PATIENCE_S
from tests.programs import outside


def source(name):
    return (Path(__file__).with_name("catalog") / name).read_text()


class Program(ABC):
    """The class describes a program, and an instance is one client of it, with one connection through the router.

    Every program keeps a list of numbers, and one connection to a server outside, which it makes again when it sees
    it closed. No client reconnects or repeats a request.
    """

    peer: ClassVar = outside.ECHO
    """The command of the server that it calls."""
    library: ClassVar = aiohttp.ClientSession
    """An asynchronous context that all its clients share."""

    def __init__(self, actor, library):
        self.actor, self.library = actor, library

    @classmethod
    def name(cls):
        return cls.__name__.lower()

    async def open(self, stack):
        async with asyncio.timeout(PATIENCE_S):
            await self.connect(stack)
        return self

    @staticmethod
    @abstractmethod
    def task():
        """Its template's."""

    @abstractmethod
    async def connect(self, stack):
        """Open the connection, and leave it to `stack` to close."""

    @abstractmethod
    async def set_up(self):
        """Once for an actor: make the empty list, and begin to call the peer."""

    @abstractmethod
    async def append(self, number):
        """Returns once the program has acknowledged the write."""

    @abstractmethod
    async def entries(self, start):
        """The list from this index on."""

    @abstractmethod
    async def clients(self):
        """How many the program believes that it has."""

    @abstractmethod
    async def call_out(self):
        """Whether the program, asked to, gets an answer from its peer."""

    async def websocket(self, stack, path="/", **options):
        endpoint = await self.actor.endpoint()
        opening = self.library.ws_connect(endpoint.url + path, headers=endpoint.headers, max_msg_size=0, **options)
        return await stack.enter_async_context(opening)
