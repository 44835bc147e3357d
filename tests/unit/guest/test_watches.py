from concurrent.futures import ThreadPoolExecutor


def watch(guest, path=".", **options):
    route = "/watches/" + guest.call("POST", "/watches", path=path, **options)["id"]

    def read(**query):
        return [f"{each['type']} {each['name']}" for each in guest.call("GET", route, **query)["items"]]

    return route, read


def test_a_watch_reports_each_kind_of_change_once_and_again_from_an_offset(guest):
    route, read = watch(guest)
    guest.run("echo >a; chmod 600 a; mv a b; rm b; mkdir c; echo >c/below")
    expected = ["created a", "modified a", "attributes a", "moved a", "created b", "removed b", "created c"]
    assert (read(), read(), read(offset=5)) == (expected, [], expected[5:])
    guest.call("DELETE", route)
    assert guest.refusal("GET", route) == guest.refusal("DELETE", route) == "NotFound"


def test_the_guests_own_write_shows_under_the_files_name_alone(guest):
    _, read = watch(guest)
    for _ in range(2):
        guest.call("PUT", "/files", b"a", path=".berth-mine")
    assert [each.removesuffix(" .berth-mine") for each in read()] == ["created", *["attributes", "modified"] * 2]


def test_a_recursive_watch_follows_folders_that_are_made_and_moved(guest):
    (guest.work / "top").mkdir()
    _, read = watch(guest, "top", recursive="true")
    guest.run("mkdir -p top/a/b/c; echo >top/a/b/c/d")
    assert set(read()) == {"created a", "created a/b", "created a/b/c", "created a/b/c/d", "modified a/b/c/d"}
    guest.run("mv top/a top/z")
    assert read() == ["moved a", "created z"]
    guest.run("rm top/z/b/c/d; mv top/z out")
    assert read() == ["removed z/b/c/d", "moved z"]
    guest.run("touch out/b/unseen; rmdir top")
    assert read() == ["removed ."]


def test_a_read_waits_for_the_first_event_and_has_its_entry(guest):
    route, _ = watch(guest, entries="true")
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(guest.call, "GET", route, wait=60)
        (guest.work / "new").mkdir()
        assert reading.result()["items"][0]["entry"]["path"] == str(guest.work / "new")


def test_watches_and_their_events_are_bounded(new_guest):
    guest = new_guest("import guest.watches as w; w.MAX_WATCHES, w.MAX_EVENTS, w.MAX_FOLDERS = 1, 4, 2")
    guest.run("touch file; mkdir -p one/two")
    assert guest.refusal("POST", "/watches", path="missing") == "NotFound"
    assert guest.refusal("POST", "/watches", path="file") == "Conflict"
    assert guest.refusal("POST", "/watches", path=".", recursive="true") == "Conflict"
    route, _ = watch(guest)
    assert guest.refusal("POST", "/watches", path=".") == "Conflict"
    guest.run("mkdir a b c d e f")
    page = guest.call("GET", route)
    assert ([each["name"] for each in page["items"]], page["lost"], page["offset"]) == (list("cdef"), 2, 6)


def test_an_abandoned_watch_gives_way(new_guest):
    guest = new_guest("import guest.watches as w; w.MAX_WATCHES, w.ABANDONED_S = 1, 0")
    (old, _), (_, read) = watch(guest), watch(guest)
    assert (guest.refusal("GET", old), read()) == ("NotFound", [])
