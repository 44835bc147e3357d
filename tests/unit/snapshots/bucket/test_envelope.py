"""The format of a snapshot in an object store."""

import random

import pytest

from berth.snapshots.local import IMAGE, Damaged

envelope = pytest.importorskip("berth.snapshots.bucket.envelope", exc_type=ModuleNotFoundError)

KEY = b"k" * 64


def written(chunks, snapshot="s"):
    writer = envelope.Writer(KEY, snapshot, IMAGE)
    return [writer.header, *map(writer.frame, chunks), writer.frame(b"", last=True)]


def read(pieces, key=KEY, snapshot="s"):
    whole = b"".join(pieces)
    reader = envelope.Reader(key, snapshot, whole[: envelope.HEADER_BYTES])
    frames, chunks = memoryview(whole)[envelope.HEADER_BYTES :], []
    while not reader.ended:
        chunk, frames = reader.chunk(frames)
        chunks.append(chunk)
    return chunks[:-1]


@pytest.mark.parametrize("seed", range(40))
def test_what_is_written_is_read_and_no_change_goes_unnoticed(seed):
    dice = random.Random(seed)
    chunks = [dice.randbytes(dice.choice([0, 1, 500])) * dice.choice([1, 40]) for _ in range(dice.randint(1, 6))]
    pieces, twin = written(chunks), written(chunks)
    assert read(pieces) == chunks

    whole = b"".join(pieces)
    at, (i, j) = dice.randrange(len(whole)), sorted(dice.sample(range(1, len(pieces)), 2))
    changes = [
        [whole[:at], bytes([whole[at] ^ 1 << dice.randrange(8)]), whole[at + 1 :]],
        [whole[:at]],
        [whole, b"\0"],
        pieces[:j],
        [*pieces[:i], b"\1" + pieces[i][1:]],
        pieces[:i] + pieces[i + 1 :],
        pieces[: i + 1] + pieces[i:],
        [*pieces[:i], pieces[j], *pieces[i + 1 : j], pieces[i], *pieces[j + 1 :]],
        [*pieces[:i], twin[i], *pieces[i + 1 :]],
    ]
    for changed in changes:
        with pytest.raises(Damaged):
            read(changed)


def test_it_opens_only_under_its_own_id_key_and_version():
    header, *frames = pieces = written([b"memory"])
    with pytest.raises(Damaged, match="chunk 1 is not as it was written"):
        read(pieces, snapshot="t")
    with pytest.raises(Damaged, match="another sealing key"):
        read(pieces, key=b"other")
    with pytest.raises(Damaged, match="it has format 3"):
        read([header[:8], b"\3", header[9:], *frames])


def test_it_is_compressed_and_shows_nothing():
    secret = random.Random(0).randbytes(32)
    whole = b"".join(written([secret + bytes(1 << 20)]))
    assert secret not in whole
    assert len(whole) < 1000
