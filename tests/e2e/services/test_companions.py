"""Tasks of several programs, from a manifest to the log."""

import pytest

from tests.e2e.harness.manifests import job

pytestmark = pytest.mark.shares_berth


def shell(name, script, **fields):
    return {"name": name, "command": ["sh", "-c", script], **fields}


def test_each_program_has_its_own_secrets_and_the_platforms_variables(berth, runtime):
    secret = {"apiVersion": "berth/v1", "kind": "Secret", "metadata": {"name": "pod"}}
    berth.apply(secret | {"spec": {"data": {"a": "one", "b": "two"}}})
    script, manifest = "echo $A.$B.$BERTH_INDEX", job("pod", "echo $A.$B.$BERTH_INDEX", runtime=runtime)
    manifest["spec"]["task"] |= {
        "env": {"A": {"secret": "pod", "key": "a"}},
        "init": [shell("first", script, env={"B": {"secret": "pod", "key": "b"}})],
        "companions": [shell("side", script)],
    }
    berth.apply(manifest)
    berth.wait("job", "pod", "Succeeded")
    assert sorted(berth.logs("job", "pod").split()) == ["..0", ".two.0", "one..0"]


def test_a_failed_init_program_is_named_with_its_code_and_its_last_words(berth):
    manifest = job("unprepared", "true", max_failures=1)
    manifest["spec"]["task"]["init"] = [shell("migrate", "echo no such table; exit 3")]
    berth.apply(manifest)
    message = berth.wait("job", "unprepared", "Failed")["message"]
    assert '"migrate" exited with code 3' in message
    assert "no such table" in message
