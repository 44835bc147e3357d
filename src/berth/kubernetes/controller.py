"""One pass of the controller: read Berth and Kubernetes, and take the next step for each pod and node.

It keeps nothing between passes. What it must remember is in pods' annotations, written before the step that
they announce, so it may be killed anywhere.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import msgspec

from berth.client import Client
from berth.kubernetes.groups import CONTROLLER, GROUP, Json, agent_options, labels_in, new_pod, node_labels, read_group
from berth.kubernetes.sizing import Group, Member, size, with_observed_runtimes
from berth.model.api.needs import Needs, NodeRoom
from berth.model.errors import BerthError, Conflict, NotFound, TimedOut
from berth.model.names import Kind
from berth.model.quantities import TASKS

if TYPE_CHECKING:
    from berth.kubernetes.api import Kubernetes

log = logging.getLogger(__name__)

OPTIONS = "berth/agent-options"
IDLE_SINCE = "berth/idle-since"
RETIRING = "berth/retiring"
DRAIN_WAIT_S = 1.0
"""A drain that takes longer goes on at the server, and is checked again in the next pass."""
RETRY_S = 30.0
"""A pod that fails younger than this keeps its place until then, so an agent that cannot start causes no churn."""


class Pod:
    def __init__(self, pod: Json) -> None:
        metadata, phase = pod["metadata"], pod.get("status", {}).get("phase")
        self.name: str = metadata["name"]
        self.group: str = metadata["labels"][GROUP]
        self.machine: str | None = pod["spec"].get("nodeName")
        self.annotations: dict[str, str] = metadata.get("annotations", {})
        self.created_at = datetime.fromisoformat(metadata["creationTimestamp"]).timestamp()
        self.deleting = "deletionTimestamp" in metadata
        self.running = phase == "Running"
        self.ended = phase in ("Succeeded", "Failed")

    def idle_s(self, now: float) -> float:
        with suppress(KeyError, ValueError):
            return max(0, now - datetime.fromisoformat(self.annotations[IDLE_SINCE]).timestamp())
        return 0


class ReconcilePass:
    def __init__(self, berth: Client, kubernetes: "Kubernetes", name: str, carried: Sequence[str], now: float) -> None:
        self._berth, self._kubernetes, self._name, self._carried, self._now = berth, kubernetes, name, carried, now
        self.problems: list[str] = []

    @contextmanager
    def _isolating(self, subject: str) -> Iterator[None]:
        """A problem with one group, pod or node holds up no other."""
        try:
            yield
        except NotFound:
            pass
        except BerthError as error:
            self.problems.append(f"{subject}: {error.message}")

    def run(self) -> None:
        # Nodes are read first: a node whose pod is missing from a later list cannot be one that has just come.
        needs = msgspec.convert(self._berth.needs(), Needs)
        pods = {pod.name: pod for pod in map(Pod, self._kubernetes.pods())}
        templates = {each["metadata"]["name"]: each for each in self._kubernetes.templates()}
        nodes = {node.name: node for node in needs.nodes if node.labels.get(CONTROLLER) == self._name}
        groups = {}
        for name, template in sorted(templates.items()):
            with self._isolating(f'Group "{name}"'):
                its_nodes = (node for node in nodes.values() if node.labels.get(GROUP) == name)
                if "deletionTimestamp" not in template["metadata"]:
                    groups[name] = with_observed_runtimes(read_group(template, self._name, self._carried), its_nodes)
        for node in nodes.values():
            if not node.connected and (node.name not in pods or pods[node.name].ended):
                with self._isolating(f'Node "{node.name}"'):
                    self._remove(node)
        members = []
        for pod in pods.values():
            with self._isolating(f'Pod "{pod.name}"'):
                self._sync_pod(pod, groups.get(pod.group), nodes.get(pod.name))
            if self._is_member(pod, nodes.get(pod.name)):
                labels = labels_in(pod.annotations[OPTIONS]) if OPTIONS in pod.annotations else None
                members.append(Member(name=pod.name, group=pod.group, idle_s=pod.idle_s(self._now), labels=labels))
            elif pod.name in nodes:
                nodes[pod.name].open = False
        members = [member for member in members if member.group in groups]
        sizes = size(list(groups.values()), members, needs)
        for name, count in sizes.add.items():
            with self._isolating(f'Group "{name}"'):
                for _ in range(count):
                    log.info('Pod "%s" is added.', self._kubernetes.create(new_pod(templates[name])))
        for member in members:
            pod, retire = pods[member.name], member.name in sizes.retire
            with self._isolating(f'Pod "{pod.name}"'):
                if retire and pod.running and OPTIONS in pod.annotations and pod.name not in nodes:
                    raise BerthError("It has not joined, and may hold work that the server does not know. See its log.")
                self._mark(pod, idle=pod.name in sizes.idle, retire=retire)

    def _is_member(self, pod: Pod, node: NodeRoom | None) -> bool:
        if pod.deleting or RETIRING in pod.annotations:
            return False
        return not pod.ended or (node is None and self._now < pod.created_at + RETRY_S)

    def _sync_pod(self, pod: Pod, group: Group | None, node: NodeRoom | None) -> None:
        """A pod that is being deleted needs nothing: its preStop hook has the node leave, controller or none."""
        if pod.deleting:
            return
        if pod.ended:
            if node is None and not self._is_member(pod, node):
                log.warning('Pod "%s" has ended, and is deleted.', pod.name)
                self._kubernetes.delete(pod.name)
        elif RETIRING in pod.annotations:
            self._retire(pod, node)
        elif group and pod.machine and OPTIONS not in pod.annotations:
            labels = node_labels(group, self._kubernetes.machine_labels(pod.machine))
            self._kubernetes.annotate(pod.name, {OPTIONS: agent_options(group, pod.name, labels)})

    def _mark(self, pod: Pod, *, idle: bool, retire: bool) -> None:
        now = datetime.fromtimestamp(self._now, UTC).isoformat()
        if retire:
            self._kubernetes.annotate(pod.name, {RETIRING: now})
        elif idle != (IDLE_SINCE in pod.annotations):
            self._kubernetes.annotate(pod.name, {IDLE_SINCE: now if idle else None})

    def _retire(self, pod: Pod, node: NodeRoom | None) -> None:
        if node:
            if self._berth.cordon(node.name)["status"]["used"].get(TASKS, "0") != "0":
                # Work came between the read and the cordon.
                self._berth.uncordon(node.name)
                self._kubernetes.annotate(pod.name, {RETIRING: None, IDLE_SINCE: None})
                return
            try:
                self._berth.drain(node.name, timeout_s=DRAIN_WAIT_S)
            except TimedOut as error:
                self.problems.append(error.message)
                return
            self._berth.delete(Kind.NODE, node.name)
        self._kubernetes.delete(pod.name)
        log.info('Pod "%s" was idle, and is retired.', pod.name)

    def _remove(self, node: NodeRoom) -> None:
        """A pod can be deleted by force while its machine runs on, so force waits for the end of the node's lease."""
        try:
            self._berth.delete(Kind.NODE, node.name)
        except Conflict:
            if not node.absent:
                return
            if unsaved := self._berth.get(Kind.NODE, node.name)["status"].get("unsavedVolumes"):
                choice = f"Run `berth volume recover node/{node.name}` to go on from their last copies."
                raise Conflict(f"Its pod is gone, with the latest data of {unsaved} volumes. {choice}") from None
            log.warning('Node "%s" went with state that it had not saved. Its actors are rolled back.', node.name)
            self._berth.delete(Kind.NODE, node.name, force=True)
        log.info('Node "%s" is removed, since its pod is gone.', node.name)
