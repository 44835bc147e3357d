"""E2B's code interpreter, through its real clients."""

import base64
import json
import subprocess
import sys

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox

from tests.e2e.harness.waiting import eventually
from tests.paths import EXAMPLES

pytestmark = [pytest.mark.gvisor, pytest.mark.shares_berth]

CHART = """
    import matplotlib.pyplot as plt
    plt.bar(sales.city, sales.total)
    plt.title("Sales")
    plt.show()
"""
# As docs/guides/e2b.md has it.
REDIRECTED = """
import os, httpx, e2b_code_interpreter

class Sandbox(e2b_code_interpreter.Sandbox):
    _jupyter_url = os.environ["E2B_SANDBOX_URL"]
    _client = property(lambda self: httpx.Client(headers={"E2b-Sandbox-Id": self.sandbox_id}))

with Sandbox.create() as sandbox:
    print(sandbox.run_code("6 * 7", context=sandbox.create_code_context()).text)
"""
IN_JAVASCRIPT = """
(async () => {
  const sandbox = await require("@e2b/code-interpreter").Sandbox.create();
  await sandbox.runCode("x = 6");
  console.log((await sandbox.runCode("x * 7")).text);
  await sandbox.runCode("1", { language: "co\\r\\nbol" }).catch((error) => console.log(error.message));
  await sandbox.kill();
})();
"""


def test_the_interpreter_does_a_whole_job(e2b, berth):
    with Sandbox.create(envs={"REGION": "north"}) as sandbox:
        actor = berth.client.actors.named(sandbox.sandbox_id)
        actor.write_file("sales.csv", "city,total\nOslo,3\nTurku,4\n")

        table = sandbox.run_code("import os, pandas; sales = pandas.read_csv('sales.csv'); sales").results[0]
        assert table.data == {"city": ["Oslo", "Turku"], "total": [3, 4]}
        assert "<table" in table.html
        (figure,) = sandbox.run_code(CHART).results
        assert base64.b64decode(figure.png).startswith(b"\x89PNG")
        assert [(bar.label, bar.value) for bar in figure.chart.elements] == [("Oslo", 3), ("Turku", 4)]

        printed = sandbox.run_code("print(os.environ['REGION'], os.environ['ONCE']); 1 / 0", envs={"ONCE": "'once'"})
        assert (printed.logs.stdout, printed.error.name) == (["north 'once'\n"], "ZeroDivisionError")
        with pytest.raises(TimeoutException):
            sandbox.run_code("while True: pass", timeout=0.5)
        assert sandbox.run_code("str(sales.total.sum())", timeout=20).text == "7"

        other = sandbox.create_code_context(cwd="/tmp", language="js")
        assert sandbox.run_code("process.cwd() + process.env.REGION", context=other).text == "/tmpnorth"
        assert sandbox.list_code_contexts()[-1].id == other.id
        sandbox.remove_code_context(other)
        with pytest.raises(NotFoundException):
            sandbox.run_code("1", context=other)
        with pytest.raises(SandboxException, match=r"No kernel for .*cobol"):
            sandbox.run_code("1", language="cobol")

        assert e2b.envd(sandbox, "POST", "/execute", json.dumps({"code": "#" * 2**20})).status == 413
        assert e2b.envd(sandbox, "POST", "/execute", '{"code": "1"}', {"X-Access-Token": ""}).status == 401
        assert e2b.envd(sandbox, "GET", "/contexts", None, {"X-Access-Token": ""}).status == 401


@pytest.mark.slow
def test_code_runs_on_through_a_fork_and_its_client_misses_nothing(e2b, berth):
    waiting = "import os, time; print('a', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.01)\nprint('b')"
    with Sandbox.create() as sandbox:
        actor = berth.client.actors.named(sandbox.sandbox_id)

        def cut_in(message):
            if message.line == "a\n":
                actor.fork("twin")
                actor.write_file("go", "")

        assert sandbox.run_code(waiting, on_stdout=cut_in).logs.stdout == ["a\n", "b\n"]


@pytest.mark.slow
def test_the_javascript_client_and_a_redirected_old_one_run_code(e2b, tmp_path):
    (new := tmp_path / "new.cjs").write_text(IN_JAVASCRIPT)
    (old := tmp_path / "old.py").write_text(REDIRECTED)

    assert e2b.node(new).startswith('42\n400 No kernel for "co? bol" is installed.')
    assert e2b.old_python(old) == "42\n"


@pytest.mark.slow
def test_the_example_runs_a_smolagents_agent(e2b, berth):
    done = subprocess.run([sys.executable, EXAMPLES / "e2b_agent.py"], capture_output=True, text=True, timeout=200)

    assert done.stdout.splitlines()[-1:] == ["Turku sold the most: 9."], done.stderr
    eventually(lambda: berth.names("actor") == [])
