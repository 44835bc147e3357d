"""Checkpoints are written here as gVisor's release of 2024 writes them. `tests/programs` has real ones."""

import random

import pytest

from berth.agent.runtimes.gvisor.checkpoint.deleted_epoll import silence_deleted_entries

INT, UINT, NIL, REF, STRING, ARRAY, MAP, STRUCT, FIELDS, INTERFACE, TYPE = 1, 2, 5, 6, 7, 9, 10, 11, 13, 14, 17
NAMED, POINTER = 0, 1


def framed(data):
    return len(data).to_bytes(4) + data


def uint(number, width=1):
    digits = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 7 * width), 7)]
    return b"".join(framed(bytes([digit])) for digit in [*(digit | 0x80 for digit in digits[:-1]), digits[-1]])


def uints(*numbers):
    return b"".join(map(uint, numbers))


def string(text):
    return uint(len(text)) + framed(text)


def struct(type_number, *fields):
    return uints(STRUCT, type_number, FIELDS, len(fields)) + b"".join(fields)


class Checkpoint:
    def __init__(self, chance):
        self._chance = chance
        self._types = [b"pkg/sentry/kernel.Kernel", *(b"other%d" % n for n in range(chance.randrange(20, 300)))]
        self._types += [b"pkg/sentry/vfs.epollInterest", b"pkg/sentry/vfs.epollInterestKey"]
        self._entry_type, self._key_type = len(self._types) - 1, len(self._types)
        self._objects = []
        """Each as it is, and as it should become."""

    def add(self, data, mended=None):
        number = uints(UINT, len(self._objects) + 1)
        self._objects.append((number + data, number + (mended or data)))
        return len(self._objects)

    def add_instance(self, registered, deleted):
        entries = [self._add_entry(is_deleted=False) for _ in range(registered)]
        for _ in range(deleted):
            self._add_entry(is_deleted=True)
        tags = [0, *[len(uint(STRUCT))] * registered]  # Only the first pair has them.
        pairs = (self._key()[tag:] + uints(REF, entry, 0)[tag:] for entry, tag in zip(entries, tags, strict=False))
        self.add(uints(MAP, registered) + b"".join(pairs))

    def add_forgery(self):
        """A task's data, which begins as an entry or an instance does."""
        starts = (uints(STRUCT, self._entry_type, FIELDS, 8), uints(MAP, 1 << 40) + self._key())
        junk = uints(*self._chance.choices([INT, NIL, REF, ARRAY, STRUCT, FIELDS, INTERFACE, 1 << 60], k=20))
        self.add(uint(STRING) + string(self._chance.choice(starts) + junk))

    def _key(self):
        field = uint(2 * len(b"vfsfd") - 1) + framed(b"vfsfd")
        return struct(self._key_type, uints(REF, 900, 1) + field + uints(NAMED, 3), uints(INT, 14))

    def _add_entry(self, is_deleted):
        links = struct(2, uints(REF, 0, 0), uints(REF, 0, 0))
        waiter = struct(
            3, links, uints(INTERFACE, POINTER, NAMED, self._entry_type, REF, len(self._objects) + 1, 0), uint(NIL)
        )
        mask = uint(self._chance.choice([0x19, 0x2019, 0x8000001D]))

        def entry(mask):
            rest = (uint(NIL), links, uints(UINT, 7), uints(ARRAY, 2, INT, 28, 0))
            return struct(self._entry_type, uints(REF, 901, 0), self._key(), waiter, uint(UINT) + mask, *rest)

        return self.add(entry(mask), entry(uint(0, width=len(mask) // 5)) if is_deleted else None)

    def files(self):
        types = b"".join(uint(TYPE) + string(name) + uint(1) + string(b"field") for name in self._types)
        return [b"gVisorSF" + types + b"".join(objects) for objects in zip(*self._objects, strict=True)]


def silenced(folder, state):
    (folder / "checkpoint.img").write_bytes(state)
    silence_deleted_entries(folder)
    return (folder / "checkpoint.img").read_bytes()


@pytest.mark.parametrize("seed", range(30))
def test_only_the_masks_of_deleted_entries_change(tmp_path, seed):
    checkpoint = Checkpoint(chance := random.Random(seed))
    for _ in range(chance.randint(1, 4)):
        checkpoint.add_instance(registered=chance.choice([0, 1, 2, 130]), deleted=chance.randrange(4))
    written, mended = checkpoint.files()
    assert silenced(tmp_path, written) == mended


@pytest.mark.parametrize("seed", range(30))
def test_a_checkpoint_that_makes_no_sense_is_left_alone(tmp_path, caplog, seed):
    checkpoint = Checkpoint(random.Random(seed))
    checkpoint.add_instance(registered=1, deleted=1)
    checkpoint.add_forgery()
    written, _ = checkpoint.files()
    assert (silenced(tmp_path, written), "may hold deleted epoll entries" in caplog.text) == (written, True)


def test_a_checkpoint_in_an_unknown_format_is_left_alone(tmp_path, caplog):
    written = b"gVisorSF\x12\x18pkg/sentry/kernel.Kernel"
    assert (silenced(tmp_path, written), "in no format" in caplog.text) == (written, True)


def test_a_checkpoint_with_no_epoll_is_left_alone(tmp_path, caplog):
    written = b"gVisorSF" + uint(TYPE) + string(b"pkg/sentry/kernel.Kernel") + uints(0, UINT, 1, NIL)
    assert (silenced(tmp_path, written), caplog.text) == (written, "")
