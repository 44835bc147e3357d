"""The rules for what only a sandbox has."""

import pytest

from berth.formats.native import write_document
from berth.model.spec.tasks import Outbound
from tests.unit.formats.test_native import document, job, read, refusal, template


def actor(**spec):
    return document("Actor", {"template": "python", **spec})


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("deny", Outbound()),
        ([], Outbound()),
        ("Allow", Outbound(allow=("0.0.0.0/0",))),
        (["203.0.113.7", "10.1.0.0/16", "10.0.0.0/8"], Outbound(allow=("10.0.0.0/8", "203.0.113.7/32"))),
        ({"allow": ["10.0.0.0/8"], "dns": False}, Outbound(allow=("10.0.0.0/8",), dns=False)),
        (
            ["PyPI.org.", "*.a.test", "pypi.org", "203.0.113.7"],
            Outbound(allow=("203.0.113.7/32", "*.a.test", "pypi.org")),
        ),
        (["10.0.0.0/8", "0.0.0.0/0"], Outbound(allow=("0.0.0.0/0", "10.0.0.0/8"))),
        (["128.0.0.0/1", "0.0.0.0/1"], Outbound(allow=("0.0.0.0/1", "128.0.0.0/1"))),
        ({"allow": ["0.0.0.0/0"], "deny": ["203.0.113.7"]}, Outbound(allow=("0.0.0.0/0",), deny=("203.0.113.7/32",))),
    ],
)
def test_outbound_has_one_normal_form_that_reads_back(written, meant):
    assert read(job(image="host", outbound=written)).spec.task.outbound == meant
    assert read(write_document(read(actor(outbound=written)))).spec.outbound == meant


def test_a_passive_template_needs_no_command_and_may_have_all_the_rest():
    fields = {"passive": True, "durable": "/work//space/", "limits": {"processes": 64, "disk": "1Gi"}, "api": {}}
    manifest = read(template({"lifetime": "1d", "deleteAfterIdle": "Never"}, command=[], **fields))
    assert manifest.spec.task.durable == "/work/space"
    assert read(write_document(manifest)) == manifest


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (actor(outbound="all"), "Write deny, allow, or a list"),
        (actor(outbound=True), "Write deny, allow, or a list"),
        *(
            (actor(outbound=[entry]), "is neither a host name nor a CIDR")
            for entry in (
                "*",
                "*.",
                "all",
                "a.*.test",
                "*a.test",
                "a..test",
                "https://a.test",
                "a.test:443",
                "\u212a.test",
            )
        ),
        (actor(outbound=["10.0.0"]), "is not a CIDR"),
        (actor(outbound={"allow": ["0.0.0.0/0"], "deny": ["a.test"]}), "Write addresses here"),
        (actor(outbound={"allow": ["203.0.113.0/24"], "deny": ["203.0.113.7"]}), "takes addresses out of 0.0.0.0/0"),
        (actor(outbound={"allow": ["a.test"], "dns": False}), "only as it is resolved"),
        (actor(outbound=["10.0.0.0/33"]), "is not a CIDR"),
        (actor(outbound=["2001:db8::/32"]), "is IPv6"),
        (actor(outbound=["10.1.2.3/8"]), "Write 10.0.0.0/8 for the network, or 10.1.2.3 for the one host"),
        (actor(outbound=[f"10.{n // 256}.{n % 256}.1" for n in range(257)]), "more than 256"),
        (job(outbound="allow"), 'the process runtime cannot honour "outbound"'),
        (job(image="nginx", limits={"disk": "1G"}), 'the podman runtime cannot honour "limits"'),
        (template(limits={"disk": "1GB!"}), 'limits.disk: "1GB!" is not a quantity'),
        (job(limits={"memory": "much"}), 'limits.memory: "much" is not a quantity'),
        (job(limits={"memory": "1G"}, resources={"memory": "1Gi"}), "is less than the 1Gi"),
        (template(limits={"disk": "100"}), "Write 1Mi or more"),
        (job(image="host", passive=True), 'only an ActorTemplate has "passive"'),
        (template(passive=True), "command: a passive actor has no program"),
        (template(command=[], passive=True, ready={"tcp": True}), "ready: a passive actor has no program"),
        (job(image="host", durable="/data"), 'only an ActorTemplate has "durable"'),
        (template(runtime="process", durable="/data"), 'cannot honour "durable"'),
        (template(durable="data"), "is not absolute"),
        (template(durable="/"), "is all that the task has"),
        (template(durable="/proc"), "a folder that the sandbox provides"),
        (template(durable="/run"), "holds a folder that the sandbox provides"),
        (template({"lifetime": "0s"}), 'lifetime: "0s" leaves no time'),
        (template({"start": "fork"}), "boot"),
        (template({"warm": 65}), "64"),
        (template({"warm": 1}, runtime="process"), "warm: only a task on gVisor"),
        (actor(deleteAfterIdle=0), 'deleteAfterIdle: "0" leaves no time'),
    ],
)
def test_a_mistake_is_refused_with_its_mend(bad, words):
    assert words in refusal(bad).message
