"""Configs and Secrets: whom a change restarts, and where a secret must never be."""

import base64
import json
from contextlib import suppress
from pathlib import Path
from secrets import token_hex

import pytest

from tests.e2e.harness.manifests import document, job
from tests.e2e.harness.puppets import Puppet, apply_file


def config(**data):
    return document("Config", "settings", {"data": data})


def secret(**data):
    return document("Secret", "keys", {"data": data})


def files_holding(value, paths):
    forms = (value.encode(), base64.b64encode(value.encode()).rstrip(b"="), value.encode().hex().encode())
    found = []
    for path in paths:
        with suppress(OSError):
            content = path.read_bytes()
            found += [path for form in forms if form in content]
    return found


@pytest.mark.shares_berth
def test_a_changed_config_restarts_just_those_that_use_the_value(berth):
    colour, size = ({"config": "settings", "key": key} for key in ("colour", "size"))
    berth.apply(config(colour="red", size="9"))
    by_env = Puppet(berth, "by-env", task={"env": {"COLOUR": colour}}).start()
    by_file = Puppet(berth, "by-file", task={"files": {"etc/colour": colour}}).start()
    other = Puppet(berth, "other", task={"env": {"SIZE": size}}).start()
    assert (by_env.get("/env")["COLOUR"], by_file.get("/file/etc/colour")) == ("red", "red")
    bystander = other.get()

    told = apply_file(berth, config(colour="blue", size="9")).stdout

    assert ("restarts service/by-env, service/by-file\n" in told, told.count("removed")) == (True, 2)
    assert (by_env.get("/env")["COLOUR"], by_file.get("/file/etc/colour")) == ("blue", "blue")
    assert other.get() == bystander

    assert 'Service "other" uses it' in apply_file(berth, config(colour="blue"), code=2).stderr
    assert "by-env" in berth.cli("delete", "config", "settings", code=1).stderr
    assert berth.client.get("config", "settings")["spec"]["data"] == {"colour": "blue", "size": "9"}


def test_a_secret_reaches_its_tasks_and_nothing_else(berth):
    old, new = token_hex(12), token_hex(12)
    key = {"secret": "keys", "key": "key"}
    uses = {"env": {"KEY": key}, "files": {"key": key}}
    web = Puppet(berth, task=uses)
    unstartable = job("unstartable", "", command=["no-such-program"], **uses)

    commands = [
        apply_file(berth, secret(key=old), web.document()),
        apply_file(berth, secret(key=new, extra=new), flags=["--dry-run"]),
        apply_file(berth, secret(key=new)),
        apply_file(berth, unstartable, code=1),
        apply_file(berth, secret(key=[new]), code=2),
        berth.cli("apply", "-f", "-", stdin=json.dumps(secret(key=new))[:-2], code=2),
        berth.cli("get", "secrets", "-o", "yaml"),
        berth.cli("describe", "secret", "keys"),
        berth.cli("events"),
    ]
    replies = [
        berth.api("POST", "/v1/apply", json.dumps({"items": [secret(key={new: new})]})),
        berth.api("GET", "/v1/services/web/versions"),
        berth.api("GET", "/v1/events"),
        *(
            berth.api("GET", f"/v1/{subject}/{view}")
            for subject in ("secrets/keys", "services/web", "jobs/unstartable")
            for view in ("describe", "why")
        ),
    ]

    assert (web.get("/env")["KEY"], web.get("/file/key")) == (new, new)
    assert "(secret)" in commands[1].stdout
    assert [reply.status for reply in replies] == [400] + [200] * 8
    said = "".join([*(each.stdout + each.stderr for each in commands), *(each.body.decode() for each in replies)])
    database = list(berth.node.folder.glob("berth.db*"))
    assert files_holding("puppet.py", database), "what is not secret can be found this way"
    for value in (old, new):
        assert value not in said + berth.node.output
        assert files_holding(value, [*database, *Path("/proc").glob("[0-9]*/cmdline")]) == []

    berth.delete("service", "web")
    assert [files_holding(value, berth.node.folder.rglob("*")) for value in (old, new)] == [[], []]
