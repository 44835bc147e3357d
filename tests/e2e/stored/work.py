"""A user's program, which `releases.py` runs on an earlier release to leave work for today's to find.

It keeps to that release's manual, and imports nothing of the tests, which follow today's.
"""

import json
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import berth

PROGRAM = """
import itertools, os, socket
counts = itertools.count(1)
with socket.create_server(("", int(os.environ["PORT"]))) as listener:
    while True:
        with listener.accept()[0] as caller:
            if caller.recv(65536):
                caller.sendall(b'HTTP/1.0 200 OK\\r\\n\\r\\n{"count": %d}' % next(counts))
"""
COUNTER = {"command": ["python3", "-S", "program.py"], "files": {"program.py": PROGRAM}, "ready": {"tcp": True}}
NEVER_IDLE = {"freezeAfter": "never", "suspendAfter": "never"}
SECOND_PORT = 9000
EVERY_BYTE = bytes(range(256))

TALLY = "n=0; while read line; do n=$((n + 1)); echo $n $line; done"
STEPS = "n=0; until [ -e /results/enough ]; do n=$((n + 1)); echo $n >&3; sleep 0.05; done 3>/results/steps"


def document(kind, name, spec):
    return {"apiVersion": "berth/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def templates(image):
    secret, of_image = {"secret": "keys", "key": "word"}, {"image": image, "ready": {"tcp": True}}
    grants = {"api": {"role": "viewer"}, "outbound": ["203.0.113.0/24"], "limits": {"processes": 64}}
    scratch = {"scratch": {"common": "/common"}}
    seed = scratch | {"name": "seed", "command": ["sh", "-c", "echo once >>/common/seeded"]}
    side = {"name": "side", "image": image, "env": {"PORT": str(SECOND_PORT)}}
    tasks = {
        "host": COUNTER,
        "host-user": COUNTER | {"user": "nobody", "workingFolder": "/tmp"},
        "oci": of_image,
        "oci-user": of_image | {"user": "1000:2000"},
        "granted": COUNTER | {"env": {"WORD": secret}} | grants,
        "pod": COUNTER | scratch | {"init": [seed], "companions": [side]},
        "desk": {"passive": True, "durable": "/work"},
    }
    usual = {"pool": "earlier", "idle": NEVER_IDLE}
    drowsy = usual | {"idle": NEVER_IDLE | {"freezeAfter": "100ms"}}
    return [
        document("WorkerPool", "earlier", {"workers": 16}),
        document("ActorTemplate", "drowsy", drowsy | {"task": of_image | {"runtime": "gvisor"}}),
        *(
            document("ActorTemplate", name, usual | {"task": task | {"runtime": "gvisor"}})
            for name, task in tasks.items()
        ),
    ]


def count(actor, times=1, *, port=None):
    """Have the program in an actor add to the count in its memory, and return that."""
    endpoint, opener = actor.endpoint(port), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(times):
        with opener.open(urllib.request.Request(f"{endpoint.url}/cgi-bin/count", None, endpoint.headers)) as reply:
            reached = json.load(reply)["count"]
    return reached


def tally(command, line):
    """Give a line to a command that runs `TALLY`, and return its answer."""
    command.write(f"{line}\n")
    answer = ""
    for piece in command:
        if (answer := answer + piece.text).endswith("\n"):
            break
    return answer.strip()


def counter(client, name, template, *, asleep=True):
    """It is left at 3, with the snapshot `first` at 1."""
    actor = client.actors.create(name, template=template, exist_ok=True)
    count(actor)
    actor.snapshot("first")
    assert count(actor, 2) == 3
    if asleep:
        actor.suspend(durable=True)
    return actor


def family(client):
    """Besides a counter: a fork of it, a fork of its named snapshot, and a previous snapshot at 3."""
    actor = counter(client, "parent", "host")
    actor.fork("twin")
    actor.fork("young-twin", snapshot="first")
    assert count(actor, 2) == 5
    actor.suspend(durable=True)


def pod(client):
    actor = counter(client, "pod", "pod", asleep=False)
    assert count(actor, 7, port=SECOND_PORT) == 7
    actor.suspend(durable=True)


def sandbox(client, name, *, asleep=True):
    """Of the built-in template, with files, and a command in the background that has had two lines."""
    box = client.actors.create(name)
    box.write_file("/project/bytes", EVERY_BYTE, mode=0o750)
    box.exec("ln -s bytes link && echo early >note", cwd="/project", check=True)
    command = box.start(TALLY, stdin=True)
    assert tally(command, "a") == "1 a"
    box.snapshot("first")
    box.write_file("/project/note", "late\n")
    assert tally(command, "b") == "2 b"
    if asleep:
        box.suspend(durable=True)


def desk(client):
    actor = client.actors.create("desk", template="desk")
    actor.write_file("/work/note", "early\n")
    actor.snapshot("first")
    actor.write_file("/work/note", "late\n")
    actor.suspend(durable=True)


def checkpointed_job(client, results):
    """It is evicted in the middle of its steps, from a queue that stays stopped."""
    task = {"runtime": "gvisor", "command": ["sh", "-c", STEPS], "mounts": [{"host": results, "path": "/results"}]}
    queue = document("Queue", "paused", {"quota": [{"resources": {"cpu": {"nominal": "1"}}}]})
    client.apply([queue, document("Job", "steps", {"queue": "paused", "onPreemption": "checkpoint", "task": task})])
    steps = Path(results, "steps")
    while not (steps.exists() and steps.read_text()):
        time.sleep(0.02)
    client.stop_queue("paused", "drain")
    client.wait("job", "steps", "Pending")


def everything(client, image, results):
    service = {"task": {"runtime": "gvisor", "image": image, "ready": {"tcp": True}, "stopGrace": "1s"}}
    client.apply(documents := [*templates(image), document("Service", "web", service)])
    client.actors.create("unwoken", template="host")
    with ThreadPoolExecutor(3) as threads:
        jobs = [
            threads.submit(family, client),
            threads.submit(pod, client),
            threads.submit(sandbox, client, "box"),
            threads.submit(sandbox, client, "awake-box", asleep=False),
            threads.submit(counter, client, "awake", "granted", asleep=False),
            threads.submit(counter, client, "frozen", "drowsy", asleep=False),
            threads.submit(counter, client, "c1", "counter"),
            threads.submit(desk, client),
            threads.submit(checkpointed_job, client, results),
            *(threads.submit(counter, client, name, name) for name in ("host-user", "oci", "oci-user", "granted")),
        ]
    for job in jobs:
        job.result()
    for kind, name, state in [
        ("actor", "frozen", "Frozen"),
        ("job", "hello", "Succeeded"),
        ("service", "idler", "Running"),
        ("service", "web", "Running"),
        ("stream", "ticks", "Running"),
    ]:
        client.wait(kind, name, state)
    return {
        "documents": documents,
        "token": client.create_token("viewer", namespace="shop")["token"],
        "attempts": attempts(client),
    }


def attempts(client):
    """Of all that is left running."""
    running = [
        ("actor", "awake"),
        ("actor", "awake-box"),
        ("actor", "frozen"),
        ("service", "idler"),
        ("service", "web"),
        ("stream", "ticks"),
    ]
    return {name: [each["attempt"] for each in client.get(kind, name)["status"]["instances"]] for kind, name in running}


def one_sandbox(client):
    client.apply([document("Secret", "keys", {"data": {"word": "only-for-tests"}})])
    sandbox(client, "box")
    return {"token": client.create_token("viewer")["token"]}


if __name__ == "__main__":
    _, installed_in, story, *arguments = sys.argv
    assert Path(berth.__file__).is_relative_to(installed_in), f"{berth.__file__} is not of the earlier release"
    with berth.connect() as client:
        json.dump({"everything": everything, "one-sandbox": one_sandbox}[story](client, *arguments), sys.stdout)
