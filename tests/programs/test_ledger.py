"""The check of a program's list must fail when the list is wrong."""

import pytest

from tests.programs.ledger import Ledger


class Remembering(list):
    async def append(self, number):
        super().append(number)

    async def entries(self, start):
        return self[start:]


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda entries: entries.pop(), "writes were lost"),
        (lambda entries: entries.pop(0), "have changed"),
        (lambda entries: entries.extend([-1]), "Nobody wrote"),
        (lambda entries: entries.extend(entries[-1:]), "done twice"),
    ],
)
async def test_a_wrong_list_is_noticed(fault, complaint):
    ledger, program = Ledger(), Remembering()
    await ledger.write(program)
    await ledger.check(program)
    await ledger.write(program)

    fault(program)

    with pytest.raises(AssertionError, match=complaint):
        await ledger.check(program)
