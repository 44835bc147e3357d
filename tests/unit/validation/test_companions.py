"""Tasks of several programs, as a manifest writes them."""

import pytest

from berth.formats.native import write_document
from tests.unit.formats.test_native import job, read, refusal, template

SIDE = {"name": "side", "command": ["true"]}
SECRET = {"secret": "db", "key": "password"}


def test_a_companion_takes_its_tasks_image_and_needs_only_args():
    written = job(
        image="app:1", command=[], args=["-v"], init=[{"name": "Fill", "args": ["x"], "scratch": {"d": "/d/"}}]
    )
    manifest = read(written)
    [fill] = manifest.spec.task.init
    assert (fill.name, fill.image, fill.scratch) == ("fill", "app:1", {"d": "/d"})
    assert read(write_document(manifest)) == manifest


def test_plain_processes_may_ask_for_the_same_things():
    same = {"files": {"a": "1"}, "scratch": {"d": "data"}}
    assert read(job(**same, user="app", companions=[SIDE | same])).spec.task.companions[0].user == "app"


@pytest.mark.parametrize(
    ("written", "path", "words"),
    [
        (job(init=[SIDE | {"name": f"n{n}"} for n in range(17)]), ("init",), "16 at most"),
        (job(init=[SIDE], companions=[SIDE | {"name": "SIDE"}]), ("companions", 0, "name"), "two programs"),
        (job(init=[SIDE | {"sidecar": True}]), ("init", 0, "sidecar"), "Move it"),
        (job(init=[{"name": "a", "args": ["x"]}]), ("init", 0, "command"), "only an OCI image"),
        (job(init=[SIDE | {"image": "app:1"}]), ("init", 0, "image"), "takes no image"),
        (job(init=[SIDE | {"env": {"1": ""}}]), ("init", 0, "env", "1"), "not a variable"),
        (job(init=[SIDE | {"env": {"K": SECRET}, "args": ["$(K)"]}]), ("init", 0, "args", 0), "from a Secret"),
        (job(init=[SIDE | {"user": "app"}]), ("init", 0, "user"), "the task's user"),
        (job(files={"a": "1"}, init=[SIDE | {"files": {"a": "2"}}]), ("init", 0), "something else"),
        (job(scratch={"d": "a"}, init=[SIDE | {"files": {"a/b": "2"}}]), ("init", 0), "begins empty"),
        (job(image="a", podmanOptions=["--name=x"], init=[SIDE]), ("podmanOptions", 0), "every container"),
        (job(binaryFiles={"a": "no!"}), ("binaryFiles", "a"), "not Base64"),
        (job(files={"a": ""}, binaryFiles={"./a": ""}), ("binaryFiles", "./a"), "same file"),
        (job(scratch={"../d": "d"}), ("scratch", "../d"), "cannot name"),
        (job(image="a", scratch={"d": "d"}), ("scratch", "d"), "not absolute"),
        (job(image="a", workingFolder="d"), ("workingFolder",), "not absolute"),
        (job(actorFile="name"), ("actorFile",), "only an ActorTemplate"),
        (template(actorFile="/proc/name"), ("actorFile",), "sandbox provides"),
        (template(durable="/data", init=[SIDE]), ("init",), "both"),
        (template(init=[SIDE | {"mounts": [{"host": "/a", "path": "/a"}]}]), ("init", 0, "mounts"), "snapshot"),
        (
            job(command=[], cpuPools={"p": 1}, processes=[{"command": ["a"], "pool": "p"}], companions=[SIDE]),
            ("companions",),
            "both",
        ),
    ],
)
def test_what_cannot_run_is_refused_at_its_place(written, path, words):
    error = refusal(written)
    assert error.path == ("spec", "task", *path)
    assert words in error.message
