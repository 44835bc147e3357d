import io
import os
import socket
import tarfile

import pytest


def mode(path):
    return path.lstat().st_mode & 0o7777


def tar_of(*entries):
    """Each is a name, and a file's bytes or a link's target."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in entries:
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def test_a_write_makes_parents_goes_through_a_link_and_keeps_the_mode(guest):
    guest.call("PUT", "/files", b"old", path=b"a b/\xff+", mode="750")
    (guest.work / "link").symlink_to(file := guest.work / os.fsdecode(b"a b/\xff+"))
    guest.call("PUT", "/files", iter([b"ne", b"w"]), path="link")
    assert (guest.call("GET", "/files", path=bytes(file)), mode(file)) == (b"new", 0o750)
    assert (guest.work / "link").is_symlink()


def test_a_range_of_a_file_is_sent_alone(guest):
    (guest.work / "a").write_bytes(data := os.urandom(300_000))
    for offset, length in [(0, 0), (0, 1), (7, 200_000), (299_999, 5), (300_000, 5), (10**9, 5)]:
        found = guest.call("GET", "/files/range", path="a", offset=offset, length=length)
        assert found == data[offset : offset + length]
    assert guest.refusal("GET", "/files/range", path="a", offset=-1, length=1) == "Invalid"


@pytest.mark.parametrize("path", [b"kept", b"new/folders/file"])
def test_a_cut_upload_leaves_things_as_they_were(guest, path):
    (guest.work / "kept").write_text("old")
    with guest.connect() as connection:
        connection.sendall(b"PUT /files?path=%b HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf" % path)
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(1) == b""
    assert {file.name: file.read_text() for file in guest.work.iterdir()} == {"kept": "old"}


def test_what_is_not_a_file_is_refused(guest):
    os.mkfifo(guest.work / "pipe")
    (guest.work / "full/file").mkdir(parents=True)
    for method, path, code in [
        *[(method, path, "Conflict") for method in ("GET", "PUT") for path in ("pipe", "full", "pipe/below")],
        *[(method, path, "Invalid") for method in ("GET", "PUT", "DELETE") for path in ("", "a\0")],
        ("GET", "missing", "NotFound"),
        ("DELETE", "missing", "NotFound"),
        ("DELETE", "full", "Conflict"),
        ("DELETE", "full/..", "Invalid"),
    ]:
        assert guest.refusal(method, "/files", b"x" * 500_000 if method == "PUT" else None, path=path) == code
    assert guest.refusal("PUT", "/files", b"", path="a", mode="9") == "Invalid"


def test_a_removal_follows_no_link(guest):
    (guest.work / "folder/below").mkdir(parents=True)
    (guest.work / "link").symlink_to("folder")
    guest.call("DELETE", "/files", path="link/", recursive="true")
    assert (guest.work / "folder/below").exists()
    guest.call("DELETE", "/files", path="folder", recursive="true")
    assert list(guest.work.iterdir()) == []


def test_a_folder_is_listed_in_pages(guest):
    (guest.work / "a").mkdir()
    (guest.work / os.fsdecode(b"b\xff")).write_text("12")
    (guest.work / "c").symlink_to("nowhere")
    page = guest.call("GET", "/folders", path=".", limit=2)
    assert [(item["name"], item["type"]) for item in page["items"]] == [("a", "folder"), ("b\udcff", "file")]
    page = guest.call("GET", "/folders", path=".", limit=2, after=os.fsencode(page["continue"]))
    assert ([(item["type"], item["target"]) for item in page["items"]], page["continue"]) == (
        [("link", "nowhere")],
        None,
    )


def test_a_folder_goes_out_and_in_again_unchanged(guest):
    name = os.fsdecode(b"\xff" + b"n" * 200)
    (source := guest.work / "source/closed").mkdir(parents=True)
    (source / name).write_bytes(data := os.urandom(300_001))
    (source / name).chmod(0o751)
    (source / "link").symlink_to("/nowhere")
    os.mkfifo(source / "pipe")
    os.utime(source, (5, 5))
    source.chmod(0o500)
    archive = guest.call("GET", "/archive", path="source/")
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        assert opened.getnames()[:2] == ["source", "source/closed"]
    for _ in range(2):
        guest.call("PUT", "/archive", archive, path="new/copy")
    copy = guest.work / "new/copy/source/closed"
    assert ((copy / name).read_bytes(), mode(copy / name), mode(copy), copy.stat().st_mtime) == (data, 0o751, 0o500, 5)
    assert (str((copy / "link").readlink()), len(list(copy.iterdir()))) == ("/nowhere", 2)
    assert guest.refusal("GET", "/archive", path="missing") == "NotFound"


def test_an_archive_that_is_damaged_or_leads_out_is_refused(guest):
    whole = tar_of(("a", b"1"), ("b", b"2" * 2000))
    escapes = (tar_of(("../out", b"")), tar_of((f"{guest.work}/out", b"")), tar_of(("up", ".."), ("up/out", b"")))
    for archive in (b"", b"no tar" * 200, whole[:1024], whole[:2000], tar_of(("n" * (2 << 20), b"")), *escapes):
        assert guest.refusal("PUT", "/archive", archive, path="in") == "Invalid"
    assert sorted(path.name for path in guest.work.rglob("*")) == ["a", "in", "up"]


def test_a_large_file_passes_in_bounded_memory(new_guest):
    guest, block, count = new_guest(), os.urandom(1 << 20), 128
    guest.call("PUT", "/files", (block for _ in range(count)), path="big")
    with guest.open("GET", "/files", path="big") as response:
        assert sum(data == block for data in iter(lambda: response.read(len(block)), b"")) == count
    with guest.open("GET", "/archive", path="big") as response:
        guest.call("PUT", "/archive", iter(lambda: response.read(len(block)), b""), path="copy")
    assert ((guest.work / "copy/big").stat().st_size, guest.peak_bytes < 40 << 20) == (count << 20, True)
    for path in ("big", "copy"):
        guest.call("DELETE", "/files", path=path, recursive="true")


def test_a_tree_is_listed_to_a_depth_in_pages_of_any_size(guest):
    for name in ("a/b/c/d", "a/b-", "a-/x", "e"):
        (guest.work / name).mkdir(parents=True)
    (guest.work / "a/link").symlink_to("../a-")
    for limit in (1, 2, 3, 100):
        names, after = [], ""
        while after is not None:
            page = guest.call("GET", "/folders", path=".", depth=3, limit=limit, after=after)
            names, after = names + [item["name"] for item in page["items"]], page["continue"]
        assert names == ["a", "a/b", "a/b/c", "a/b-", "a/link", "a-", "a-/x", "e"]


def test_an_entry_has_its_tidy_path_its_owner_and_what_a_link_leads_to(guest):
    assert guest.call("PUT", "/folders", path="a/b/")["created"]
    assert not guest.call("PUT", "/folders", path="a/b")["created"]
    (guest.work / "link").symlink_to("a/b")
    entry = guest.call("GET", "/entry", path="./a/../link")
    assert (entry["path"], entry["owner"]) == (str(guest.work / "link"), guest.work.owner())
    assert entry["resolved"] == {"type": "folder", "path": str(guest.work / "a/b")}
    assert guest.call("GET", "/entry", path="link/..")["path"] == str(guest.work / "a")
    assert guest.refusal("GET", "/entry", path="missing") == "NotFound"


def test_a_move_makes_parents_and_one_that_fails_leaves_things_as_they_were(guest):
    (guest.work / "full/file").mkdir(parents=True)
    (guest.work / "a").write_text("a")
    assert guest.refusal("POST", "/move", path="missing", to="new/b") == "NotFound"
    assert guest.refusal("POST", "/move", path="a", to="full") == "Conflict"
    assert guest.refusal("POST", "/move", path="full", to="full/new/below") == "Failed"
    assert guest.call("POST", "/move", path="a", to="x/y")["size"] == 1
    assert sorted(str(path.relative_to(guest.work)) for path in guest.work.rglob("*")) == [
        "full",
        "full/file",
        "x",
        "x/y",
    ]


def test_an_unknown_user_and_bad_attributes_are_refused(guest):
    for query in ({"user": "no-such"}, {"user": "0:no-such"}, {"attributes": "[]"}, {"attributes": '{"a": 1}'}):
        assert guest.refusal("PUT", "/files", b"", path="a", **query) == "Invalid"
    assert list(guest.work.iterdir()) == []
