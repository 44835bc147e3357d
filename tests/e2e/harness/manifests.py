"""Documents for `apply`."""

from pathlib import Path

from berth.model.names import HOSTNAME_LABEL

PROGRAM = Path(__file__).with_name("program.py").read_text()
NEVER_IDLE = {"freezeAfter": "never", "suspendAfter": "never"}


def document(kind, name, spec, **metadata):
    return {"apiVersion": "berth/v1", "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}


def pool(name, workers):
    return document("WorkerPool", name, {"workers": workers})


def template(runtime, name="counter", *, pool="default", idle=NEVER_IDLE, spec=None, **task):
    """A template of `program`, unless `task` says otherwise."""
    usual = {
        "runtime": runtime,
        "command": ["python3", "-S", "program.py"],
        "files": {"program.py": PROGRAM},
        "ready": {"http": "/ready"},
    }
    return document("ActorTemplate", name, {"pool": pool, "idle": idle, "task": usual | task} | (spec or {}))


def actor(name, template="counter", **metadata):
    return document("Actor", name, {"template": template}, **metadata)


def job(name, script, *, runtime="process", count=1, max_failures=1, namespace="default", spec=None, **task):
    """A job that runs a shell script."""
    task = {"runtime": runtime, "command": ["sh", "-c", script], "stopGrace": "1s"} | task
    spec = {"task": task, "count": count, "recovery": {"maxFailures": max_failures}} | (spec or {})
    return document("Job", name, spec, namespace=namespace)


def on_node(name):
    """The part of a job's spec that keeps it to one node."""
    return {"nodeSelector": {HOSTNAME_LABEL: name}}


def until_exists(path):
    return f"until [ -e '{path}' ]; do sleep 0.02; done"
