"""One-command jobs on Berth and on Nomad, behind one interface, so that the same code times both."""

import time
from collections.abc import Collection, Sequence
from contextlib import closing
from typing import Protocol

from benchmarks.harness.cluster import Cluster, document
from benchmarks.harness.nomad import Nomad
from benchmarks.harness.processes import TIMEOUT_S
from benchmarks.harness.results import Failure
from berth.client import Json

MEMORY_MIB = 16
"""What each task asks for. Nomad takes no task without an ask, so Berth's tasks have the same limit to set up."""


class Orchestrator(Protocol):
    name: str
    pid: int
    processes_at_rest: int

    def submit(self, job: str, command: Sequence[str]) -> None:
        """One request, which returns once the job is stored."""

    def await_success(self, group: str, jobs: Collection[str]) -> None:
        """Return as soon as the API says that all have succeeded, without polling. See `job_names`."""

    def remove(self, job: str) -> None: ...


def job_names(group: str, count: int) -> list[str]:
    """Each API can select a group's jobs, so that neither is slowed by listing those of earlier turns."""
    return [f"{group}-{number}" for number in range(count)]


class BerthJobs:
    name = "Berth"
    processes_at_rest = 1

    def __init__(self, berth: Cluster) -> None:
        self.pid, self._client = berth.pid, berth.client

    def submit(self, job: str, command: Sequence[str]) -> None:
        task = {"runtime": "process", "command": list(command), "resources": {"memory": f"{MEMORY_MIB}Mi"}}
        manifest = document("Job", job, {"task": task, "recovery": {"maxFailures": 1}})
        manifest["metadata"]["labels"] = {"group": job.rpartition("-")[0]}
        self._client.apply([manifest])

    def await_success(self, group: str, jobs: Collection[str]) -> None:
        waiting, selector, deadline = set(jobs), f"group={group}", time.monotonic() + TIMEOUT_S

        def see(job: Json) -> None:
            if job["status"]["state"] == "Succeeded":
                waiting.discard(job["metadata"]["name"])
            elif job["status"]["state"] == "Failed" or time.monotonic() > deadline:
                raise Failure(f"Berth's job {job['metadata']['name']} did not succeed: {job['status']}")

        pages = list(self._client.pages("job", selector=selector))
        for page in pages:
            for job in page["items"]:
                see(job)
        with closing(self._client.watch("job", pages[0]["revision"], selector=selector)) as changes:
            while waiting:
                see(next(changes)["object"])

    def remove(self, job: str) -> None:
        self._client.delete("job", job)


class NomadJobs:
    name = "Nomad"
    processes_at_rest = 2
    """The agent, and the `unshare` that holds it."""

    def __init__(self, nomad: Nomad) -> None:
        self.pid, self._nomad = nomad.pid, nomad

    def submit(self, job: str, command: Sequence[str]) -> None:
        task = {
            "Name": "task",
            "Driver": "raw_exec",
            "Config": {"command": command[0], "args": list(command[1:])},
            "Resources": {"CPU": 1, "MemoryMB": MEMORY_MIB},
            "LogConfig": {"MaxFiles": 1, "MaxFileSizeMB": 1},
        }
        group = {
            "Name": "group",
            "Tasks": [task],
            "EphemeralDisk": {"SizeMB": 10},
            "RestartPolicy": {"Attempts": 0, "Mode": "fail"},
            "ReschedulePolicy": {"Attempts": 0, "Unlimited": False},
        }
        self._nomad.call("POST", "/v1/jobs", {"Job": {"ID": job, "Type": "batch", "TaskGroups": [group]}})

    def await_success(self, group: str, jobs: Collection[str]) -> None:
        waiting, index, deadline = set(jobs), 0, time.monotonic() + TIMEOUT_S
        while waiting:
            listed, index = self._nomad.call("GET", f"/v1/jobs?prefix={group}-&index={index}&wait=10s")
            for job in listed:
                counts = job["JobSummary"]["Summary"]["group"]
                if counts["Complete"]:
                    waiting.discard(job["ID"])
                elif counts["Failed"] or time.monotonic() > deadline:
                    raise Failure(f"Nomad's job {job['ID']} did not succeed: {counts}")

    def remove(self, job: str) -> None:
        self._nomad.call("DELETE", f"/v1/job/{job}")
