"""The built-in templates for agents: code in kernels, packages, and work that keeps a sandbox awake."""

import pytest

import berth as sdk
from tests.e2e.harness.waiting import eventually
from tests.e2e.harness.wheels import wheel

pytestmark = pytest.mark.gvisor

COUNTING = "nohup sh -c 'until [ -e /tmp/done ]; do echo >>/tmp/count; sleep 0.05; done' >/dev/null 2>&1 &"
DRAW = "random.random(), numpy.random.random()"


def hasty(**task):
    task = {"passive": True} | task
    idle = {"freezeAfter": "0s", "suspendAfter": "1s", "awakeWhileAtWork": True}
    spec = {"task": task, "idle": idle, "warm": 0}
    return {"apiVersion": "berth/v1", "kind": "ActorTemplate", "metadata": {"name": "hasty"}, "spec": spec}


def work_of(box):
    return box.info().raw["status"].get("work")


def upload_wheel(box, name, version):
    file, data = wheel(name, version)
    box.write_file(f"/tmp/{file}", data)
    return f"/tmp/{file}"


@pytest.mark.shares_berth
def test_work_keeps_a_sandbox_and_its_fork_awake_until_it_ends(berth):
    berth.apply(hasty())
    box = berth.client.actors.create("box", template="hasty")
    box.exec(COUNTING, check=True)
    twin = box.fork("twin")

    for each in (box, twin):  # No call reaches the twin.
        assert eventually(lambda each=each: work_of(each)).startswith("sh (pid ")
    assert "It stays awake while it is at work: sh" in " ".join(berth.client.why("actor", "twin")["lines"])

    box.write_file("/tmp/done", "")
    berth.wait("actor", "box", "Suspended")
    assert (twin.info().state, bool(work_of(twin))) == ("Running", True)


@pytest.mark.slow
def test_work_goes_on_unasked_after_berth_is_killed_or_shut_down(berth):
    berth.apply(hasty())
    box = berth.client.actors.create("box", template="hasty")
    box.exec(COUNTING, check=True)
    box.run_code("x = 1", check=True)

    for stop in (berth.node.kill, berth.node.interrupt):
        stop()
        berth.node.start()
        box = berth.client.actors.named("box")
        eventually(lambda box=box: box.info().state == "Running" and work_of(box))

    box.write_file("/tmp/done", "")
    berth.wait("actor", "box", "Suspended")
    assert box.run_code("x").text == "1"


@pytest.mark.slow
def test_kernels_live_through_sleep_and_forks_and_draw_their_own_numbers(berth):
    patient = berth.clean_ups.enter_context(sdk.connect(berth.api_url, berth.token("admin")))
    box, other = (patient.actors.create(name, template="code-interpreter-v1") for name in ("box", "other"))
    assert len({each.run_code("import random; random.random()").text for each in (box, other)}) == 2
    box.run_code("import numpy.random, time; x = 1", check=True)
    box.run_code("let y = 2", language="js", check=True)
    box.run_code("z=3", language="bash", check=True)

    box.suspend()
    twin = box.fork("twin")

    ours, theirs = (each.run_code(f"[{DRAW}]").results[0].json for each in (box, twin))
    assert not set(ours) & set(theirs)
    assert twin.run_code("x").text == "1"
    assert twin.run_code("y", language="js").text == "2"
    assert twin.run_code("echo $z", language="bash").stdout.strip() == "3"

    box.run_code("random.seed(1); numpy.random.seed(1)", check=True)
    assert box.fork("seeded").run_code(DRAW).text == box.run_code(DRAW).text

    waiting = "import os; print('a', flush=True)\nwhile not os.path.exists('/tmp/go'): time.sleep(0.01)\nprint('b')"

    def cut_in(text):
        if "a" in text:
            box.snapshot("midway")
            box.write_file("/tmp/go", "")

    assert box.run_code(waiting, on_stdout=cut_in).stdout == "a\nb\n"


@pytest.mark.slow
def test_a_kernel_that_takes_too_much_memory_dies_alone(berth):
    berth.apply(hasty(limits={"memory": "256Mi"}))
    box = berth.client.actors.create("box", template="hasty")

    with pytest.raises(sdk.CodeFailed, match=r"KernelDied.*memory limit"):
        box.run_code("import time\nkept = []\nwhile True: kept.append(b'x' * (8 << 20)); time.sleep(0.01)", check=True)

    assert box.run_code("1").text == "1"
    assert box.info().raw["status"]["rollbacks"] == 0


@pytest.mark.slow
def test_what_the_user_or_a_kernel_installs_is_there_for_both_and_after_a_fresh_start(berth):
    box = berth.client.actors.create("box", template="code-interpreter-v1")
    newer_click, greeting = upload_wheel(box, "click", "99"), upload_wheel(box, "greeting", "1")
    both = "import click, greeting, yaml; print(click.VERSION, greeting.VERSION)"

    assert box.exec(["bash", "-lc", f"pip install -q --no-index {newer_click}; id -un; pwd; click"]).stdout.split() == [
        *("user", "/home/user", "99")
    ]
    assert box.run_code(f"!pip install -q --no-index {greeting}\n{both}").stdout.split()[-2:] == ["99", "1"]

    box.suspend()
    box.resume(source="fresh")
    assert box.exec(["python", "-c", both]).stdout == "99 1\n"
    assert box.exec("sudo id -u").stdout == "0\n"
