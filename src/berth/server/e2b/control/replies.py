"""How a sandbox is described to a client."""

import math
from datetime import datetime
from typing import Any, Literal
from urllib.parse import urlsplit

from aiohttp import web
from msgspec import field

from berth.kinds.actor.spec import AtDeadline
from berth.kinds.route.sites import actors_domain
from berth.model.guards import Access
from berth.model.quantities import CPU, MEMORY, amount, seconds_or_never
from berth.model.spec.tasks import DEFAULT_DISK
from berth.net.addresses import LOOPBACK, ROUTER_PORT
from berth.net.e2b import domain, wildcard_domain
from berth.server.e2b import credentials, network
from berth.server.e2b.credentials import Purpose
from berth.server.e2b.sandbox import ENVD_VERSION, Sandbox
from berth.server.e2b.wire import Reply
from berth.server.operations.base import Context

MIB = 2**20


class Identity(Reply, kw_only=True):
    id: str = field(name="sandboxID")
    template: str = field(name="templateID")
    alias: str
    client: str = field(default="berth", name="clientID")
    envd_version: str = ENVD_VERSION


class Connection(Identity, kw_only=True):
    envd_access_token: str
    traffic_access_token: str
    """The router's token for the actor, and after a dot the pass for the calls that bring nothing else."""
    domain: str


class Listed(Identity, kw_only=True):
    state: Literal["running", "paused"]
    started_at: datetime
    end_at: datetime
    cpu_count: int
    memory_mb: int = field(name="memoryMB")
    disk_size_mb: int = field(name="diskSizeMB")
    metadata: dict[str, str]
    paused_retention_seconds: int | None
    expires_at: datetime | None
    volume_mounts: list[dict[str, str]]


def connection(box: Sandbox, http: web.Request) -> Connection:
    context, key_id = box.context, box.grant.id
    routed = context.actor_tokens.token(box.record.uid)
    return Connection(
        id=box.id,
        template=box.template_id,
        alias=box.template_id,
        envd_access_token=credentials.issue(context, key_id, box.id),
        traffic_access_token=f"{routed}.{credentials.issue(context, key_id, box.id, Purpose.TRAFFIC)}",
        domain=_domain(box, http),
    )


def listed(box: Sandbox) -> Listed:
    record, moment = box.record, box.context.control.cluster.moment
    spec, expires_at = record.manifest.spec, record.expires_at if box.pause else None
    retention_s = seconds_or_never(spec.delete_after_pause)
    return Listed(
        id=box.id,
        template=box.template_id,
        alias=box.template_id,
        state="running" if box.is_running else "paused",
        started_at=moment(record.created_at),
        end_at=moment(box.pause.at if box.pause else record.deadline_at or record.created_at),
        cpu_count=cpu_count(box),
        memory_mb=memory_bytes(box) // MIB,
        disk_size_mb=amount(MEMORY, box.task.limits.disk or DEFAULT_DISK) // MIB,
        metadata=box.metadata,
        paused_retention_seconds=round(retention_s) if retention_s else None,
        expires_at=moment(expires_at) if expires_at else None,
        volume_mounts=[{"name": each.volume or "", "path": each.path} for each in spec.volumes],
    )


def details(box: Sandbox, http: web.Request) -> dict[str, Any]:
    """What one sandbox is shown with, besides what a list has."""
    spec = box.record.manifest.spec
    pauses = spec.deadline is not None and spec.deadline.then is AtDeadline.PAUSE
    public = {"allowPublicTraffic": spec.access is Access.PUBLIC} if spec.access else {}
    return {
        "envdAccessToken": credentials.issue(box.context, box.grant.id, box.id),
        "domain": _domain(box, http),
        "allowInternetAccess": network.has_internet(box),
        "network": {**network.shown(box), **public},
        "lifecycle": {"onTimeout": "pause" if pauses else "kill", "autoResume": spec.auto_resume},
        **({"pauseMode": "filesystem" if box.pause.ends_commands else "full"} if box.pause else {}),
    }


def cpu_count(box: Sandbox) -> int:
    """With no `cpu` of its own, it may use all of a node's."""
    own = box.task.resources.get(CPU)
    return max(1, math.ceil((amount(CPU, own) if own else _least_of_nodes(box.context, CPU)) / amount(CPU, "1")))


def memory_bytes(box: Sandbox) -> int:
    limit = box.task.memory_limit
    return amount(MEMORY, limit) if limit else _least_of_nodes(box.context, MEMORY)


def _least_of_nodes(context: Context, resource: str) -> int:
    nodes = context.control.cluster.nodes.values()
    return min((node.record.info.capacity.get(resource, 0) for node in nodes), default=0)


def _domain(box: Sandbox, http: web.Request) -> str:
    """A wildcard Route's, or at the host by which this client reaches the API. The port is that machine's router's."""
    cluster = box.context.control.cluster
    node = cluster.nodes.get(box.context.own_node or "") or next(iter(cluster.nodes.working.values()), None)
    port = urlsplit(node.record.info.router or "").port if node else None
    if wildcard := actors_domain(cluster, box.key.namespace):
        return wildcard_domain(wildcard, port or ROUTER_PORT)
    return domain(box.key.namespace, urlsplit(f"//{http.host}").hostname or LOOPBACK, port or ROUTER_PORT)
