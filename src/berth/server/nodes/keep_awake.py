"""What the server remembers of commands that keep their actors awake, to have nodes wait for them again."""

import asyncio
from collections import Counter

from berth.model.link import calls
from berth.model.names import Key


class KeepAwakeCommands:
    """Nodes do not report when one ends, so the oldest of the namespace that has most make room."""

    def __init__(self) -> None:
        self._commands: dict[tuple[Key, str], None] = {}
        self.renewals: set[asyncio.Task[None]] = set()
        """Held here since they run to their end, whatever becomes of the request that began them."""

    def add(self, actor: Key, command: str) -> None:
        self._commands[actor, command] = None
        if len(self._commands) > calls.MAX_TUNNELS:
            ((greatest, _),) = Counter(key.namespace for key, _ in self._commands).most_common(1)
            del self._commands[next(each for each in self._commands if each[0].namespace == greatest)]

    def of(self, actor: Key) -> list[str]:
        return [command for key, command in self._commands if key == actor]

    def discard(self, actor: Key, command: str) -> None:
        self._commands.pop((actor, command), None)
