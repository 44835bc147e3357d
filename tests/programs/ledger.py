"""What a program's list must hold, from what its clients sent and what it acknowledged."""

import itertools
from dataclasses import dataclass, field

_numbers = itertools.count(1)


@dataclass
class Ledger:
    seen: list = field(default_factory=list)
    """The list as it was last read."""
    acknowledged: set = field(default_factory=set)
    """Since then."""
    unanswered: set = field(default_factory=set)
    """These may be there or not."""

    async def write(self, client):
        self.unanswered.add(number := next(_numbers))
        await client.append(number)
        self.unanswered.remove(number)
        self.acknowledged.add(number)

    async def check(self, client, start=None):
        """Read the list from `start`, or else from the last entry that was seen."""
        start = max(len(self.seen) - 1, 0) if start is None else start
        entries = await client.entries(start)
        old, new = entries[: len(self.seen) - start], entries[len(self.seen) - start :]
        assert old == self.seen[start:], "Entries that were there have changed."
        assert sorted(self.acknowledged - set(new)) == [], "Acknowledged writes were lost."
        assert sorted(set(new) - self.acknowledged - self.unanswered) == [], "Nobody wrote these here."
        assert len(new) == len(set(new)), "A write was done twice."
        self.seen += new
        self.acknowledged.clear()
        self.unanswered -= set(new)
