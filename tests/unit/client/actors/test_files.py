"""Files in and out, and above all that a copy out writes only under its destination."""

import io
import os
import socket
import tarfile
import threading
from itertools import repeat

import pytest

import berth

ARCHIVE = "GET /v1/actors/box/archive"
FILES = "/v1/actors/box/files"


def entry(name, kind=tarfile.REGTYPE, target="", mode=0o644):
    header = tarfile.TarInfo(name)
    header.type, header.linkname, header.mode, header.size = kind, target, mode, 4 * (kind == tarfile.REGTYPE)
    return header


def folder(name):
    return entry(name, tarfile.DIRTYPE)


def link(name, target):
    return entry(name, tarfile.SYMTYPE, target)


def hard_link(name, target):
    return entry(name, tarfile.LNKTYPE, target)


def tar(*entries, form=tarfile.PAX_FORMAT):
    whole = io.BytesIO()
    with tarfile.open(fileobj=whole, mode="w", format=form) as archive:
        for each in entries:
            archive.addfile(each, io.BytesIO(b"data"))
    return whole.getvalue()


@pytest.fixture
def outside(tmp_path):
    """A folder beside the destination, which no test may change."""
    (outside := tmp_path / "local" / "outside").mkdir(parents=True)
    (outside / "secret").write_text("mine")
    yield outside
    assert [(path.name, path.read_text(), path.stat().st_nlink) for path in outside.iterdir()] == [
        ("secret", "mine", 1)
    ]
    assert set(os.listdir(outside.parent)) <= {"outside", "copy"}  # noqa: PTH208


@pytest.fixture
def copy(outside):
    return outside.with_name("copy")


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_folder_comes_out_with_its_odd_names_modes_and_links(api, box, copy, form):
    odd = "é" * 100 + "\udcff"
    entries = entry(f"p/sub/{odd}", mode=0o4755), link("p/sub/up", f"../sub/{odd}"), hard_link("p/same", f"p/sub/{odd}")
    api.reply(ARCHIVE, [tar(folder("p"), *entries, form=form)])
    assert box.download("/p", copy) == []
    assert (copy / "sub/up").read_bytes() == b"data"
    assert (copy / "same").samefile(copy / "sub" / odd)
    assert (copy / "same").stat().st_mode & 0o7700 == 0o700


@pytest.mark.parametrize(
    "entries",
    [
        [entry("p/../outside/secret")],
        [entry("outside/secret")],
        [entry("{outside}/secret")],
        [hard_link("p/a", "{outside}/secret")],
        [hard_link("p/a", "p/../outside/secret")],
        [link("p/a", "."), entry("p/a/b")],
        [entry("p")],
    ],
)
def test_an_archive_that_reaches_outside_is_refused(api, box, outside, copy, entries):
    spelt = [entry(e.name.format(outside=outside), e.type, e.linkname.format(outside=outside)) for e in entries]
    api.reply(ARCHIVE, [tar(folder("p"), *spelt)])
    with pytest.raises(berth.BerthError, match=r"cannot be trusted|Cannot write"):
        box.download("/p", copy)
    assert not copy.exists()


def test_devices_and_links_that_lead_out_are_left_out(api, box, outside, copy):
    harmless = folder("p"), link("p/d/top", "..")
    left_out = [
        link("p/absolute", str(outside)),
        link("p/up", "../outside"),
        link("p/by-way-of", "d/top/../outside"),
        hard_link("p/moved", "p/d/top"),
        entry("p/device", tarfile.CHRTYPE),
        entry("p/pipe", tarfile.FIFOTYPE),
    ]
    api.reply(ARCHIVE, [tar(*harmless, *left_out, entry("p/up/secret"))])
    assert box.download("/p", copy) == [each.name.removeprefix("p/") for each in left_out]
    assert sorted(path.name for path in copy.iterdir()) == ["d", "up"]


def test_a_link_that_was_in_the_destination_is_not_written_through(api, box, outside, copy):
    copy.mkdir()
    (copy / "file").symlink_to(outside / "secret")
    (copy / "twin").hardlink_to(outside / "secret")
    (copy / "folder").symlink_to(outside)
    api.reply(ARCHIVE, [tar(folder("p"), entry("p/file"), entry("p/twin"), entry("p/folder/secret"))])
    api.reply(ARCHIVE, [tar(folder("p"), entry("p/file"), entry("p/twin"))])
    with pytest.raises(berth.BerthError, match="'folder'"):
        box.download("/p", copy)
    assert (copy / "file").is_symlink()

    box.download("/p", copy)
    assert (copy / "file").read_bytes() == (copy / "twin").read_bytes() == b"data"


@pytest.mark.parametrize(
    ("bound", "enough", "mend"), [("max_bytes", 12, "--max-size"), ("max_entries", 6, "--max-entries")]
)
def test_a_copy_past_its_bound_changes_nothing_and_the_bound_can_be_raised(api, box, copy, bound, enough, mend):
    copy.mkdir()
    (copy / "a").write_text("old")
    (copy / "mine").write_text("kept")
    archive = tar(folder("p"), entry("p/a"), entry("p/unnamed/folders/b"), entry("p/c"))

    api.reply(ARCHIVE, [archive])
    with pytest.raises(berth.BerthError, match=mend):
        box.download("/p", copy, **{bound: enough - 1})
    assert {path.name: path.read_text() for path in copy.iterdir()} == {"a": "old", "mine": "kept"}

    api.reply(ARCHIVE, [archive])
    box.download("/p", copy, **{bound: enough})
    assert sorted(path.name for path in copy.iterdir()) == ["a", "c", "mine", "unnamed"]
    assert (copy / "a").read_text() == "data"


def test_a_file_of_a_terabyte_is_refused_at_its_header(api, box, copy):
    (huge := entry("p")).size = 1 << 40
    api.reply(ARCHIVE, [huge.tobuf(tarfile.GNU_FORMAT)])
    with pytest.raises(berth.BerthError, match="more than 4,294,967,296 bytes"):
        box.download("/p", copy / "deep" / "file")
    assert not copy.exists()


def test_a_link_that_is_asked_for_is_followed_in_the_sandbox(api, box, outside, copy):
    api.reply(ARCHIVE, [tar(link("p", "../outside/secret"))])
    api.reply(ARCHIVE, [tar(entry("secret"))])
    box.download("/a/p", copy)
    assert (copy.is_symlink(), copy.read_bytes()) == (False, b"data")
    assert api.requests[1].query["path"] == "/a/../outside/secret"


@pytest.mark.parametrize("end", [[], [None]])
def test_a_file_that_is_cut_short_replaces_nothing(api, connect, copy, end):
    copy.write_text("old")
    api.reply(ARCHIVE, [tar(entry("p"))[:514], *end])
    with connect(patience_s=0) as client, pytest.raises(berth.Unavailable):
        client.actors.named("box").download("/p", copy)
    assert copy.read_text() == "old"


def test_a_header_of_any_size_is_not_read_into_memory(api, box, copy):
    api.reply(ARCHIVE, [tar(entry("p" * 100_000))])
    with pytest.raises(berth.BerthError, match="a header is damaged"):
        box.download("/p", copy)


@pytest.mark.parametrize(
    "fields", [{"size": "-1"}, {"path": "p/a\0b"}, {"GNU.sparse.major": "1", "GNU.sparse.minor": "0"}]
)
def test_an_extended_header_that_makes_no_sense_is_refused(api, box, copy, fields):
    (odd := folder("p/a")).pax_headers = fields
    api.reply(ARCHIVE, [tar(folder("p"), odd)])
    with pytest.raises(berth.BerthError, match="a header is damaged"):
        box.download("/p", copy)


def test_a_folder_goes_in_as_a_tar_with_links_unfollowed(api, box, outside, copy):
    (copy / "sub").mkdir(parents=True)
    (copy / "sub/run").write_bytes(b"x" * 300_001)
    (copy / "link").symlink_to(outside)
    os.mkfifo(copy / "pipe")
    api.reply("PUT /v1/actors/box/archive", {})
    box.upload(copy, "/p")
    with tarfile.open(fileobj=io.BytesIO(api.requests[0].body)) as archive:
        assert [(each.name, each.issym()) for each in archive] == [("link", True), ("sub", False), ("sub/run", False)]
        assert archive.extractfile("sub/run").read() == b"x" * 300_001


def test_a_path_need_not_be_utf_8(api, box):
    item = {"name": "b \udcff+", "type": "file", "size": 1, "mode": 0o644, "modified": 0.0, "target": None}
    api.reply("GET /v1/actors/box/folders", {"items": [item], "continue": item["name"]})
    api.reply("GET /v1/actors/box/folders", {"items": [], "continue": None})
    api.reply(f"GET {FILES}", [b"x"])
    (found,) = box.list_files(b"/\xfe")
    assert box.read_file(found.path) == b"x"
    assert (api.requests[1].query["after"], api.requests[2].query["path"]) == ("b \udcff+", "/\udcfe/b \udcff+")


def test_a_read_starts_again_after_a_cut_and_has_a_bound(api, box):
    api.reply(f"GET {FILES}", [b"abc", None])
    api.reply(f"GET {FILES}", [b"abc", b"def"])
    assert box.read_file("/a") == b"abcdef"
    with pytest.raises(berth.BerthError, match="more than 5 bytes"):
        box.read_file("/a", max_bytes=5)


def test_a_stream_that_cannot_be_read_again_is_not_sent_again(api, box):
    api.reply(f"PUT {FILES}", [None])
    with pytest.raises(berth.Unavailable):
        box.write_file("/a", iter([b"a", b"", b"b"]), mode=0o755)
    (request,) = api.requests
    assert (request.body, request.query["mode"]) == (b"ab", "755")


def test_a_refusal_ends_an_endless_upload(connect):
    refusal = b'{"error": {"code": "Forbidden", "message": "No."}}'

    def refuse_and_read_on():
        with listener.accept()[0] as connection:
            connection.recv(1)
            connection.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: %d\r\n\r\n%b" % (len(refusal), refusal))
            while connection.recv(2**20):
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=refuse_and_read_on, daemon=True).start()
        with connect(f"http://127.0.0.1:{listener.getsockname()[1]}", "t") as client, pytest.raises(berth.Forbidden):
            client.actors.named("box").write_file("/a", repeat(b"x" * 1000))


def test_a_range_is_asked_for_alone(api, box):
    api.reply(f"GET {FILES}/range", [b"cd"])
    assert box.read_range("/a", 2, 2) == b"cd"
    assert [(each.query["offset"], each.query["length"]) for each in api.requests] == [("2", "2")]
    with pytest.raises(berth.Invalid):
        box.read_range("/a", -1, 2)


def test_a_range_is_cut_from_the_whole_file_of_a_guest_that_knows_no_ranges(api, box):
    api.refuse(f"GET {FILES}/range", berth.NotFound("This actor's guest does not know GET /files/range."))
    api.reply(f"GET {FILES}", [b"a", b"bcd", b"ef"])
    assert [box.read_range("/a", offset, 3) for offset in (0, 2, 5, 9)] == [b"abc", b"cde", b"f", b""]
