"""Generators that a program seeds as it starts. Actors of a template share them only if it asks for `start: clone`."""

import pytest

from tests.e2e.harness import manifests
from tests.programs.catalog.websocket_servers import compiled

NODE = """
const crypto = require("node:crypto");
const draw = () => JSON.stringify({randomUUID: crypto.randomUUID(), randomBytes: crypto.randomBytes(16)});
draw();
require("node:http").createServer((_, response) => response.end(draw())).listen(process.env.PORT);
"""

OPENSSL = """
import json, os, ssl
from wsgiref.simple_server import make_server

def draw(_, start_response):
    start_response("200 OK", [])
    return [json.dumps({"RAND_bytes": ssl.RAND_bytes(16).hex()}).encode()]

ssl.RAND_bytes(16)
make_server("0.0.0.0", int(os.environ["PORT"]), draw).serve_forever()
"""

TASKS = {
    "node": lambda: {"command": ["node", "--eval", NODE]},
    "openssl": lambda: {"command": ["python3", "-c", OPENSSL]},
    "java": lambda: {"command": ["java", "Draw"], "binaryFiles": compiled("Draw.java")},
}


def first_draws(berth, template, spec):
    """From each generator, what two new actors give first."""
    berth.apply(manifests.document("ActorTemplate", template, spec))
    berth.wait("template", template, "Ready")
    first, second = (berth.actor(f"{template}-{name}", template).request("GET", "/").json for name in "ab")
    return [(first[generator], second[generator]) for generator in first]


@pytest.mark.gvisor
@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_actors_draw_different_numbers_unless_they_are_clones(berth, task):
    spec = {"task": task() | {"ready": {"tcp": True}}}
    assert {a == b for a, b in first_draws(berth, "plain", spec)} == {False}
    assert {a == b for a, b in first_draws(berth, "cloned", spec | {"start": "clone"})} == {True}
