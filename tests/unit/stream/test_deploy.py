import subprocess
import sys

import msgspec
import pytest

from berth.kinds.stream.spec import Stream
from berth.model.errors import BerthError, Invalid
from berth.stream.deploy import manifest, run_locally

PIPELINE = """
from berth.stream import parameter, source

UP_TO, LOUD = parameter("up-to", 2), parameter("loud", False)
numbers = source(range(UP_TO), stage="read", resources={"memory": "64Mi"})
pipeline = numbers.stage("write", workers=2, one_per_node=True).map(lambda n: {"n": 6 // n, "loud": LOUD}).sink()
"""


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "some_numbers.py").write_text(PIPELINE)
    return file


def deployed(file, **changes):
    return manifest(file, **{"name": None, "namespace": "default", "parameters": {}, "workers": {}} | changes)


def test_a_file_becomes_a_stream(file):
    stream = msgspec.convert(deployed(file, parameters={"up-to": "5"}, workers={"read": 3}), Stream)
    read, write = stream.spec.stages
    assert (stream.metadata.name, stream.spec.parameters) == ("some-numbers", {"up-to": "5", "loud": "false"})
    assert (read.workers, read.task.resources, read.task.files) == (3, {"memory": "64Mi"}, {"pipeline.py": PIPELINE})
    assert (write.workers, write.one_per_node) == (2, True)


def test_a_local_run_prints_events_and_then_what_it_skipped(file, capsys):
    run_locally(file, parameters={"up-to": "3", "loud": "true"})
    out, err = capsys.readouterr()
    assert out == '{"n":6,"loud":true}\n{"n":3,"loud":true}\n'
    assert err.endswith("write: 1 errors\n")


def test_a_local_run_reads_what_would_be_pushed_from_standard_input(file):
    file.write_text("from berth.stream import pushed\npipeline = pushed().map(abs).sink()")
    command = [sys.executable, "-m", "berth", "stream", "run", "--local", file]
    done = subprocess.run(command, input="-1\n{\n-2\n", capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("1\n2\n", "standard input: 1 malformed\n")


def test_a_local_run_counts_what_the_query_of_a_followed_stream_skips(file):
    file.write_text(
        "from berth.stream import follow\npipeline = follow('x', query='select * where a ==~ /.*b/').sink()"
    )
    command = [sys.executable, "-m", "berth", "stream", "run", "--local", file]
    done = subprocess.run(command, input=f'{{"a": "{"b" * 2**21}"}}\n', capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("", "standard input: 1 dropped\n")


def test_a_source_that_fails_is_named_by_its_line(file):
    file.write_text("from berth.stream import source\npipeline = source(lambda _: 1 / 0).sink()")
    with pytest.raises(BerthError, match=r"numbers\.py:2: ZeroDivisionError"):
        run_locally(file, parameters={})


@pytest.mark.parametrize(
    ("text", "changes", "words"),
    [
        (PIPELINE, {"parameters": {"upto": "1"}}, 'Did you mean "up-to"'),
        (PIPELINE, {"parameters": {"up-to": "many"}}, "must be a whole number"),
        (PIPELINE, {"workers": {"reed": 1}}, 'Did you mean "read"'),
        ("x = 1", {}, "has no pipeline"),
        ("\nx = (", {}, "numbers.py:2: SyntaxError"),
        ("\n\nimport no_such_module", {}, "numbers.py:3: ModuleNotFoundError"),
        ("from berth.stream import *\na = b = pushed().sink()", {}, "several pipelines: a, b"),
        ("from berth.stream import *\na = follow('x', query='select').sink()", {}, "line 1, column"),
    ],
)
def test_a_mistake_names_its_place(file, text, changes, words):
    file.write_text(text)
    with pytest.raises(Invalid, match=words):
        deployed(file, **changes)


def test_a_worker_imports_no_parser_and_no_framework():
    program = "import sys, berth.stream.worker.process; print(*{'lark', 'aiohttp', 'yaml'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"\n"
