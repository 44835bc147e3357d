"""What a client asks of a new sandbox, as the parts of an Actor's manifest."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, field

from berth.model.errors import Invalid
from berth.model.names import Key
from berth.model.quantities import MAX_DURATION_S, MEMORY, NEVER, amount
from berth.model.spec.tasks import TaskSpec
from berth.server.e2b import network, sandbox
from berth.server.e2b.network import Network
from berth.server.e2b.wire import Request, unsupported
from berth.server.operations.base import Context

DEFAULT_TIMEOUT_S = 300
MAX_TEXT_BYTES = 64 * 1024
"""For `metadata`, and as much again for `envVars`."""
MAX_MOUNTS = 8

Timeout = Annotated[int, Meta(ge=0, le=365 * 86400)]
Retention = Annotated[int, Meta(ge=3600, le=100 * 365 * 86400)]
CpuCount = Annotated[int, Meta(ge=1, le=1024)]
MemoryMB = Annotated[int, Meta(ge=128, le=2**24)]
Document = dict[str, Any]


class AutoResume(Request):
    enabled: bool


class Mount(Request):
    name: str
    path: str


class NewSandbox(Request, kw_only=True):
    template: str = field(name="templateID")
    timeout: Timeout = DEFAULT_TIMEOUT_S
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: AutoResume | None = None
    paused_retention_seconds: Retention | None = None
    cpu_count: CpuCount | None = None
    memory_mb: MemoryMB | None = field(default=None, name="memoryMB")
    volume_mounts: Annotated[list[Mount], Meta(max_length=MAX_MOUNTS)] | None = None
    allow_internet_access: bool | None = field(default=None, name="allow_internet_access")
    network: Network | None = None
    secure: bool | None = None
    """Every call needs its token, whatever this says."""
    mcp: Any = None
    iam: Any = None

    def __post_init__(self) -> None:
        if self.mcp is not None:
            raise unsupported("E2B's MCP gateway (`mcp`). `berth mcp` offers sandboxes to a model")
        if self.iam:
            raise unsupported("workload identity (`iam`)")
        if self.auto_resume and self.auto_resume.enabled and not (self.auto_pause and self.auto_pause_memory):
            raise Invalid("autoResume needs autoPause, with a pause that keeps the memory.")
        if not (self.auto_pause or self.auto_pause_memory):
            raise Invalid("autoPauseMemory is for a sandbox that has autoPause.")
        for name, value in (self.env_vars or {}).items():
            if not name or "=" in name or "\0" in name + value:
                raise Invalid(f'envVars: {name[:80]!r} cannot be set. A name has no "=", and no variable has a NUL.')


def lifecycle(context: Context, namespace: str, asked: NewSandbox) -> Document:
    """The fields of a spec that its memory does not depend on, and which a fork can therefore change."""
    public = asked.network.allow_public_traffic if asked.network else None
    return {
        "deadline": {
            # This is for when a request resumes it. The first deadline is set once it runs.
            "after": f"{max(asked.timeout, DEFAULT_TIMEOUT_S)}s",
            "then": "pause" if asked.auto_pause else "delete",
            "endCommands": not asked.auto_pause_memory,
        },
        "autoResume": bool(asked.auto_resume and asked.auto_resume.enabled),
        "deleteAfterPause": retention(asked.paused_retention_seconds),
        "access": None if public is None else "public" if public else "token",
        "outbound": network.outbound_for_new(context, namespace, asked.network, asked.allow_internet_access),
    }


def machine(asked: NewSandbox, usual: TaskSpec) -> Document:
    """`memoryMB` is a limit. What it reserves stays as its template says, if that is less."""
    resources, limits = {"cpu": str(asked.cpu_count)} if asked.cpu_count else {}, None
    if asked.memory_mb:
        limits = {"memory": (memory := f"{asked.memory_mb}Mi")}
        if amount(MEMORY, usual.resources.get(MEMORY, "0")) > amount(MEMORY, memory):
            resources[MEMORY] = memory
    volumes = [{"path": each.path, "volume": each.name} for each in asked.volume_mounts or ()]
    return {"resources": resources, "limits": limits, "volumes": volumes}


def retention(seconds: int | None) -> str:
    """Berth counts no further than ten years."""
    return NEVER if seconds is None or seconds > MAX_DURATION_S else f"{seconds}s"


def annotations(context: Context, key: Key, metadata: dict[str, str], env: dict[str, str]) -> dict[str, str]:
    kept = {sandbox.METADATA: _json("metadata", metadata)} if metadata else {}
    return kept | ({sandbox.ENV: context.keyring.encrypt(key, sandbox.ENV, _json("envVars", env))} if env else {})


def _json(name: str, texts: dict[str, str]) -> str:
    if len(encoded := msgspec.json.encode(texts)) > MAX_TEXT_BYTES:
        raise Invalid(f"{name} is larger than {MAX_TEXT_BYTES >> 10} KiB. Put large values in a file.")
    return encoded.decode()
