"""The commands that take files, given other systems' files."""

import json
import subprocess
import sys

import pytest

from berth.model.errors import Invalid
from tests.unit.cli.test_commands import EXAMPLES

SINE = EXAMPLES / "migrating" / "mantis.json"
NATIVE = "apiVersion: berth/v1\nkind: Service\nmetadata: {name: web}\nspec: {task: {image: 'ko://a.example/web'}}\n"


@pytest.fixture
def mixed(tmp_path):
    (folder := tmp_path / "files").mkdir()
    (folder / "a.yaml.tmpl").write_text(f"{NATIVE}---\n" + SINE.read_text().replace('"slaMin"', '"odd": 1, "slaMin"'))
    return str(folder)


def test_apply_takes_a_mix_of_formats_and_warns_on_stderr(berth, api, mixed):
    api.reply("POST /v1/apply", {"items": []})
    options = ("--image", "ko://a.example/web=web:1", "--command", "run it", "-n", "team", "--no-wait")
    code, out, err = berth("apply", "-f", mixed, *options)
    web, sine = api.requests[0].body["items"]
    assert (code, out, err.count("\n"), "jobDefinition.odd" in err) == (0, "", 1, True)
    assert (web["spec"]["task"]["image"], sine["spec"]["stages"][0]["task"]["command"]) == ("web:1", ["run", "it"])
    assert sine["metadata"]["namespace"] == "team"


def test_apply_refuses_the_gaps_that_convert_leaves(berth, api, mixed):
    code, out, err = berth("convert", "-f", mixed, "-o", "json")
    assert (code, err.count("warning")) == (0, 3)
    assert [list(each) for each in json.loads(out)["items"]] == [["apiVersion", "kind", "metadata", "spec"]] * 2
    code, _, err = berth("apply", "-f", mixed, "--command", "run")
    assert (code, "a.yaml.tmpl:4: " in err, "--image" in err, api.requests) == (2, True, True, [])


def test_a_refusal_by_the_server_points_at_the_foreign_line(berth, api):
    api.refuse(
        "POST /v1/apply", Invalid("Too much."), document=0, path=["spec", "stages", 0, "task", "resources", "cpu"]
    )
    assert berth("apply", "-f", str(SINE), "--command", "run", "--no-wait") == (2, "", f"{SINE}:9: Too much.\n")


def test_delete_needs_no_command(berth, api):
    api.reply("DELETE /v1/streams/sine", {})
    assert berth("delete", "-f", str(SINE), "--no-wait") == (0, "stream/sine is being deleted\n", "")


def test_an_unknown_operators_kind_is_refused_with_what_to_do(berth, tmp_path):
    (file := tmp_path / "a.yaml").write_text("apiVersion: ray.io/v1\nkind: RayJob\nmetadata: {name: a}\n")
    code, out, err = berth("convert", "-f", str(file))
    assert (code, out, "RayJob" in err, "a Job" in err) == (2, "", True, True)


def test_an_option_that_does_nothing_or_a_path_that_no_worker_has_is_pointed_out(berth, monkeypatch):
    monkeypatch.chdir(SINE.parent)
    err = berth("convert", "-f", "mantis.json", "--image", "a=b", "--command", "python3 sine.py")[2]
    assert 'no task has the image "a"' in err
    assert f"Write {SINE.with_name('sine.py')}." in err


def test_berths_own_files_load_no_reader():
    script = "import sys; from berth.cli import run; run(sys.argv[1:]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, "convert", "-f", EXAMPLES / "web.yaml"], text=True)
    assert not [name for name in ("mantis", "ankaios", "substrate", "kubernetes") if f"foreign.{name}" in loaded]
