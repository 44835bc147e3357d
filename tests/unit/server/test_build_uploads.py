"""What a build's uploads take, and what a COPY chooses from them."""

import io
import tarfile
from contextlib import closing

import pytest

from berth.model.errors import Invalid
from berth.server.builds import uploads as bounds
from berth.server.builds.uploads import Uploads
from berth.server.operations.builds.copying import from_upload


def archive(files, mode="w", mtime=0):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode=mode) as tar:
        for name, data in files.items():
            header = tarfile.TarInfo(name)
            header.size, header.mtime = len(data), mtime
            tar.addfile(header, io.BytesIO(data))
    return packed.getvalue()


@pytest.fixture
def choose(tmp_path):
    async def choose(data, *sources, unpack=False):
        async def arriving():
            yield data

        with closing(Uploads(tmp_path)) as uploads:
            uploads.named["files"] = await uploads.add(arriving())
            return await from_upload(uploads, "files", sources, unpack=unpack)

    yield choose
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("sources", "paths", "is_one_file"),
    [
        (["a.txt"], ["a.txt"], True),
        (["../one"], ["only"], False),
        (["s*", "*.none"], ["b.txt", "deep/c"], False),
        (["*/*.txt", "./a.txt"], ["b.txt", "a.txt"], False),
    ],
)
async def test_a_file_keeps_its_name_and_a_folder_stands_for_its_contents(choose, sources, paths, is_one_file):
    chosen = await choose(archive(dict.fromkeys(("a.txt", "one/only", "src/b.txt", "src/deep/c"), b"x")), *sources)
    assert (["/".join(each.path) for each in chosen.members], chosen.is_one_file) == (paths, is_one_file)


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
async def test_add_unpacks_an_archive_and_copies_any_other_file(choose, mode):
    data = archive({"pack": archive({"inner": b"x"}, mode), "plain": b"text" * 500, "zeros": bytes(2048)})
    chosen = await choose(data, "pack", "plain", "zeros", unpack=True)
    assert [each.path for each in chosen.members] == [("inner",), ("plain",), ("zeros",)]


async def test_the_cache_goes_by_contents_and_not_by_times(choose):
    archives = (archive({"a": b"1"}), archive({"a": b"1"}, "w:gz", mtime=5), archive({"a": b"2"}))
    first, later, other = [(await choose(each, ".")).digest for each in archives]
    assert first == later != other


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"no tar" * 200,
        archive({"../out": b""}),
        archive({"a": b"x" * 900})[:700],
        b"\x1f\x8bxxxxxxxxxx",
        b"BZh9xx",
    ],
)
async def test_what_is_no_sound_archive_is_refused(choose, data):
    with pytest.raises(Invalid, match="no tar archive"):
        await choose(data, ".")


async def test_the_bound_is_on_what_an_archive_expands_to(choose, monkeypatch):
    monkeypatch.setattr(bounds, "MAX_BYTES", 100_000)
    with pytest.raises(Invalid, match="A build can copy"):
        await choose(archive({"a": bytes(200_000)}, "w:gz"), ".")
