"""A small cluster with some of everything that the dashboard shows, for its tests and its picture."""

from tests.e2e.harness import cpus
from tests.e2e.harness.actors import Actor
from tests.e2e.harness.manifests import document, job
from tests.e2e.harness.waiting import eventually

NODES = {"ash": ("east", "r1"), "elm": ("east", "r2"), "oak": ("west", "r3")}
ACTORS = ("ada", "bo", "cy", "di", "eli", "fay", "gus", "hal")
SLEEP = "exec sleep 3600"

STAGE_PROGRAM = """
import json, math, os, time
from http.server import BaseHTTPRequestHandler, HTTPServer

RATE, DROPS, BEGAN = float(os.environ["RATE"]), float(os.environ["DROPS"]), time.monotonic()

class Heartbeat(BaseHTTPRequestHandler):
    def do_GET(self):
        age = time.monotonic() - BEGAN
        events = RATE * (age + math.sin(age / 2) / 2)
        counters = {"received": int(events), "emitted": int(events * (1 - DROPS)), "dropped": int(events * DROPS)}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"counters": counters}).encode())

    def log_message(self, *_):
        pass

print("reading as", os.environ["BERTH_STAGE"], flush=True)
HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Heartbeat).serve_forever()
"""


def service(name, script, replicas=1, *, namespace="default", labels=None, spec=None, **more):
    task = {"command": ["sh", "-c", script], "resources": {"cpu": "250m", "memory": "256Mi"}, "stopGrace": "1s"}
    whole = {"replicas": replicas, "task": task | more} | (spec or {})
    return document("Service", name, whole, namespace=namespace, labels=labels or {})


def queue(name, cpu):
    quota = [{"resources": {"cpu": {"nominal": cpu}}}]
    return document("Queue", name, {"parent": "company", "quota": quota})


def queued(name, where, cpu):
    return job(name, SLEEP, spec={"queue": where}, resources={"cpu": cpu})


def stage(name, workers, rate, drops=0):
    task = {
        "command": ["python3", "-S", "stage.py"],
        "files": {"stage.py": STAGE_PROGRAM},
        "env": {"RATE": str(rate), "DROPS": str(drops)},
        "stopGrace": "1s",
    }
    return {"name": name, "workers": workers, "heartbeat": {}, "task": task}


def build(cluster):
    _start_machines(cluster)
    cluster.apply(
        document("Topology", "default", {"levels": ["zone", "rack"]}),
        document("CpuPools", "cores", {"nodeSelector": {"zone": "west"}, "pools": _POOLS}),
        queue("production", "2"),
        queue("research", "1"),
        service("web", f"echo listening on $PORT; {SLEEP}", 2, labels={"team": "shop"}),
        service("billing", "echo cannot reach the database at db:5432; exit 3", **_NEVER_READY),
        service("cart", SLEEP, namespace="shop"),
        queued("report", "production", "1"),
        queued("train", "research", "1500m"),
        job("poller", SLEEP, cpuPools={"fast": "1"}),
        job("migrate", "echo column users.email already exists; exit 1"),
        document("Stream", "clicks", {"stages": [stage("parse", 1, 12000), stage("count", 1, 11000, 0.02)]}),
    )
    actors = cluster.actors("process", *ACTORS, template="agents", workers=4)
    actors[0].count()
    for kind, name, state in _SETTLED:
        cluster.wait(kind, name, state)
    cluster.apply(*(queued(f"sweep-{number}", "research", "1") for number in range(1, 6)))
    eventually(lambda: all(each["rate"] for each in cluster.status("stream", "clicks")["stages"]))


def visit(cluster, name):
    Actor(cluster, name).count()


# With no probe, a program that is slow to exit would pass for one that had started.
_NEVER_READY = {"ready": {"http": "/"}, "spec": {"recovery": {"maxFailures": 3}}}
_POOLS = {"fast": {"type": "exclusive", "cpus": "1"}, "common": {"type": "shared", "cpus": "0"}}
_SETTLED = (
    ("service", "web", "Running"),
    ("service", "billing", "Failed"),
    ("job", "report", "Running"),
    ("job", "train", "Running"),
    ("job", "poller", "Running"),
    ("job", "migrate", "Failed"),
    ("stream", "clicks", "Running"),
)


def _start_machines(cluster):
    cluster.server()
    usual = ("--capacity", "cpu=4,memory=8Gi", *cpus.described(cluster))
    places = {name: ("--label", f"zone={zone}", "--label", f"rack={rack}") for name, (zone, rack) in NODES.items()}
    cluster.agents(**{name: (*usual, *place) for name, place in places.items()})
