"""E2B's network settings, with its real client. Berth and all that a sandbox can call are in the test's namespaces."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from berth.model.errors import Forbidden
from tests.contract.world import FAR, OTHER, PRIVATE, world_around_this_thread
from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.e2b import E2b

pytestmark = pytest.mark.gvisor

ALL = "0.0.0.0/0"
UNKNOWN, REFUSED = "6", "7"
"""curl's exit codes."""
CLOSED = {"apiVersion": "berth/v1", "kind": "Quota", "metadata": {"name": "limits"}, "spec": {"network": "closed"}}

EVALUATOR = """
import json, sys
from e2b import Sandbox, SandboxException
for line in sys.stdin:
    try:
        reply = {"value": eval(line)}
    except SandboxException as error:
        reply = {"refusal": str(error)}
    print(json.dumps(reply, default=str), flush=True)
"""
OLD_CLIENT = """
from e2b import Sandbox
try:
    Sandbox.create()
except Exception as error:
    print(error)
print(Sandbox.create(allow_internet_access=False).commands.run("echo made").stdout, end="")
"""


class Program:
    """A process of its own, since the client's threads stay in the network namespace of their first call."""

    def __init__(self, process):
        self._process = process

    def _reply(self, expression):
        print(expression, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def __call__(self, expression):
        reply = self._reply(f"({expression})")
        assert "refusal" not in reply
        return reply["value"]

    def refusal(self, expression):
        return self._reply(expression)["refusal"]

    def curl(self, sandbox, *hosts):
        """For each host, the address of the server that answered, or how that failed."""
        script = f'for host in {" ".join(hosts)}; do curl --silent --max-time 20 "$host" || printf $?; echo; done'
        return self(f"{sandbox}.commands.run({script!r}).stdout").split()


@pytest.fixture
def tell(tmp_path):
    """Runs a story, while this thread serves the world."""

    def with_berth(story, world):
        with Cluster(tmp_path) as berth:
            berth.up()
            env, pipe = {"PATH": os.environ["PATH"], **E2b(berth).variables}, subprocess.PIPE
            with subprocess.Popen(
                [sys.executable, "-c", EVALUATOR], env=env, stdin=pipe, stdout=pipe, text=True
            ) as its:
                story(world, berth, Program(its))

    async def tell(story, without=None):
        async with world_around_this_thread(tmp_path) as world:
            world.names |= {"other.test": OTHER, "inner.test": PRIVATE[0]}
            if without:  # In the mount namespace of the world alone.
                world.on_node("mount", "--no-mtab", "--bind", world.resolv_conf, shutil.which(without))
            await asyncio.to_thread(with_berth, story, world)

    return tell


async def test_a_sandbox_has_the_public_internet_until_its_owner_or_an_admin_says_otherwise(tell):
    def story(world, berth, run):
        run("box := Sandbox.create()")
        assert run.curl("box", "far.test", OTHER, "inner.test", PRIVATE[1]) == [FAR, OTHER, REFUSED, REFUSED]

        names = {"allow_out": ["far.test", "inner.test"], "deny_out": [ALL]}
        run(f"box.update_network({names})")
        assert run.curl("box", "far.test", "inner.test", "other.test", OTHER) == [FAR, REFUSED, UNKNOWN, REFUSED]
        assert "other.test" not in world.asked
        assert run("box.get_info().network").items() >= names.items()
        assert "private or special addresses" in run.refusal(f"box.update_network(dict(allow_out={[PRIVATE[0]]}))")

        berth.apply(CLOSED)
        berth.wait("quota", "limits", "settled")
        assert run.curl("box", FAR, "far.test") == [REFUSED, UNKNOWN]
        refusal = run.refusal("Sandbox.create(allow_internet_access=True)")
        assert re.search("closed the network of the namespace.*allow_internet_access=False", refusal)

    await tell(story)


@pytest.mark.slow
async def test_a_rule_and_what_its_names_resolved_to_go_through_a_pause_and_a_fork(tell):
    def story(world, berth, run):
        run(f"box := Sandbox.create(network=dict(allow_out=['*.test'], deny_out={[ALL]}))")
        fetch = "python3 -c \"import urllib.request as r; print(r.urlopen('http://far.test').read().decode())\""
        assert run(f"box.commands.run({fetch!r}).stdout") == f"{FAR}\n"
        run("box.pause(), box.connect(), (fork := box.fork()[0])")
        assert [run.curl(each, FAR, OTHER) for each in ("box", "fork")] == [[FAR, REFUSED]] * 2

        run(f"box.pause(), box.update_network(dict(deny_out={[FAR]})), box.connect()")
        assert run.curl("box", FAR, OTHER) == [REFUSED, OTHER]

        run("closed := Sandbox.create(allow_internet_access=False)")
        assert (run.curl("closed", FAR), run("closed.get_info().allow_internet_access")) == ([REFUSED], False)
        berth.cli("actor", "outbound", run("closed.sandbox_id"), f"other.test,{FAR}")
        assert run.curl("closed", FAR, "other.test", "far.test") == [FAR, OTHER, UNKNOWN]

    await tell(story)


@pytest.mark.slow
async def test_a_closed_namespace_gives_every_client_a_sandbox_and_only_an_admin_of_all_opens_it(tell, tmp_path):
    def story(world, berth, run):
        berth.apply(CLOSED)
        run("box := Sandbox.create()")
        assert (run.curl("box", FAR), run("box.get_info().allow_internet_access")) == ([REFUSED], False)
        assert "An admin has closed the network" in berth.cli("why", "actor", run("box.sandbox_id")).stdout
        assert "An admin has closed the network" in run.refusal("box.update_network({})")
        (script := tmp_path / "old.py").write_text(OLD_CLIENT)
        refusal, echo = E2b(berth).old_python(script).splitlines()
        assert ("An admin has closed the network" in refusal, echo) == (True, "made")

        for role in ("editor", "admin"):
            client = berth.client_with(berth.token(role, "default"))
            assert client.get("quota", "limits")["spec"] == {"network": "closed"}
            with pytest.raises(Forbidden, match="Only an admin of all"):
                client.delete("quota", "limits")
            with pytest.raises(Forbidden, match="Only an admin of all"):
                client.apply([CLOSED | {"spec": {}}])
        assert "closed" in berth.cli("get", "quotas").stdout
        berth.cli("delete", "quota", "limits")
        run("box.update_network({})")
        assert run.curl("box", "far.test") == [FAR]

    await tell(story)


@pytest.mark.slow
async def test_a_node_that_cannot_give_a_network_says_so_and_gives_a_sandbox_without_one(tell):
    def story(world, berth, run):
        assert re.search("no slirp4netns.*berth setup.*allow_internet_access=False", run.refusal("Sandbox.create()"))
        run("box := Sandbox.create(allow_internet_access=False)")
        assert re.search("not in force.*There is no slirp4netns", run.refusal("box.update_network({})"))
        assert run.curl("box", FAR) == [REFUSED]

    await tell(story, without="slirp4netns")
