"""Generators that a program seeds as it starts. Actors of a template share them only if it asks for `start: clone`."""

import pytest

from tests.e2e.harness import manifests
from tests.programs.catalog.websocket_servers import compiled

pytestmark = pytest.mark.gvisor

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


def first_draws(berth, program, **spec):
    """From each generator, what two new actors give first."""
    task = TASKS[program]() | {"ready": {"tcp": True}}
    berth.apply(manifests.document("ActorTemplate", program, {"task": task, **spec}))
    berth.wait("template", program, "Ready")
    first, second = (berth.actor(name, program).request("GET", "/").json for name in "ab")
    return [(first[generator], second[generator]) for generator in first]


@pytest.mark.parametrize("program", ["node", "openssl", pytest.param("java", marks=pytest.mark.slow)])
def test_actors_draw_different_numbers(berth, program):
    assert {a == b for a, b in first_draws(berth, program)} == {False}


@pytest.mark.slow
@pytest.mark.parametrize("program", ["openssl", *(name for name in ("node", "java"))])
def test_clones_draw_the_same_numbers(berth, program):
    assert {a == b for a, b in first_draws(berth, program, start="clone")} == {True}
