"""A stream whose stages run `worker_program`."""

from pathlib import Path

from tests.e2e.harness.manifests import document

PROGRAM = Path(__file__).with_name("worker_program.py").read_text()
BROKEN = {"command": ["sh", "-c", "echo cannot find my model; exit 3"]}


class Stream:
    def __init__(self, cluster, name="logs", *, spec=None, **stages):
        """Each stage is given by the fields in which it differs from the usual. Nothing is applied yet."""
        self.name, self._cluster, self._spec, self._stages = name, cluster, spec or {}, stages or {"main": {}}
        self._steering = cluster.folder / f"steering-{name}"
        self._steering.mkdir(exist_ok=True)

    def document(self, version="v1", **task):
        usual = {
            "command": ["python3", "-S", "program.py"],
            "files": {"program.py": PROGRAM},
            "env": {"STEERING": str(self._steering)},
            "stopGrace": "1s",
        }
        stages = [
            {"name": name, "heartbeat": {"every": "200ms"}, **stage, "task": usual | stage.get("task", {}) | task}
            for name, stage in self._stages.items()
        ]
        return document("Stream", self.name, {"stages": stages, "parameters": {"version": version}, **self._spec})

    def apply(self, version="v1", **task):
        self._cluster.apply(self.document(version, **task))
        return self

    def start(self, version="v1"):
        self.apply(version).wait("Running")
        return self

    def wait(self, state):
        return self._cluster.wait("stream", self.name, state)

    def flag(self, flag, whom="all"):
        """`whom` may be a version or an attempt. Returns a function that takes the flag down."""
        (file := self._steering / f"{flag}.{whom}").touch()
        return file.unlink

    @property
    def status(self):
        return self._cluster.status("stream", self.name)

    @property
    def workers(self):
        """Those that run, by `stage/index`."""
        running = (each for each in self.status["instances"] if each["state"] == "Running")
        return {f"{each['stage']}/{each['index']}": each for each in running}

    @property
    def attempts(self):
        return {worker: instance["attempt"] for worker, instance in self.workers.items()}

    @property
    def history(self):
        return self._cluster.client.describe("stream", self.name)["history"]

    @property
    def endings(self):
        return [past["reason"] for past in self.history]
