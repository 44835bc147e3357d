"""A sandbox: the actor that it is, what its annotations keep of E2B's settings, and how a call finds it."""

from dataclasses import dataclass
from functools import cached_property

import msgspec

from berth.kinds.actor import deadlines, overrides
from berth.kinds.actor.record import ActorRecord
from berth.kinds.actor.revisions import revision_to_run
from berth.model.errors import Invalid, NotFound
from berth.model.names import Key, Kind, check_name
from berth.model.spec.tasks import Task
from berth.server.auth.grants import Grant
from berth.server.e2b.credentials import namespace_of
from berth.server.e2b.wire import Refused, not_running
from berth.server.operations.actors.lifecycle import resume
from berth.server.operations.base import Context

ENVD_VERSION = "0.6.4"
"""Clients turn their features on by it."""
START_TIMEOUT_S = 55.0
"""Clients give up after 60 s, and would then not learn why."""

LABEL = "e2b/sandbox"
"""Only an actor that has it is a sandbox."""
METADATA, ENV = "e2b/metadata", "e2b/env"
"""Annotations, in JSON. The second is sealed, since variables often hold keys."""
ORIGIN = "e2b/template"
"""An annotation: the `templateID` that it was created from, which may be a snapshot's."""


@dataclass
class Sandbox:
    """As one caller may use it. Operations take `grant` and `key`."""

    context: Context
    grant: Grant
    record: ActorRecord
    """Only to be read."""

    def __post_init__(self) -> None:
        cluster, record = self.context.control.cluster, self.record
        self._program = revision_to_run(cluster, record).resolved  # The revision may go with the actor at any time.
        self.pause = deadlines.pause_of(cluster, record)

    @property
    def key(self) -> Key:
        return self.record.key

    @property
    def id(self) -> str:
        return self.key.name

    @property
    def annotations(self) -> dict[str, str]:
        return self.record.manifest.metadata.annotations

    @property
    def template_id(self) -> str:
        return self.annotations.get(ORIGIN, self.record.manifest.spec.template)

    @property
    def is_running(self) -> bool:
        """As a client sees it: it may be asleep. One that has crashed needs a connect, as one that is paused does."""
        return not (self.pause or self.record.failure)

    @cached_property
    def task(self) -> Task:
        own = self.record.overrides.get(self.record.own)
        return (overrides.applied_to(self._program, own) if own else self._program).task

    @property
    def user(self) -> str:
        """For a call that names none."""
        return self.task.command_user or self.task.user or "root"

    @property
    def workdir(self) -> str | None:
        return self.task.working_folder

    @cached_property
    def env(self) -> dict[str, str]:
        """Its `envVars`. They go with each command, and not into its actor's spec, so it can take a warm instance."""
        sealed = self.annotations.get(ENV)
        return _text_map(self.context.keyring.decrypt(self.key.namespace, sealed)) if sealed else {}

    @property
    def metadata(self) -> dict[str, str]:
        return _text_map(self.annotations.get(METADATA, "{}"))


def is_sandbox(record: object, label: str = LABEL) -> bool:
    return isinstance(record, ActorRecord) and not record.deleting and label in record.manifest.metadata.labels


def present(context: Context, grant: Grant, record: object, label: str = LABEL) -> Sandbox | None:
    """For a record that has just been read. One whose time is up is gone, though it is deleted a moment later."""
    if not (isinstance(record, ActorRecord) and is_sandbox(record, label)):
        return None
    is_over = (at := record.expires_at) is not None and at <= context.control.cluster.now
    return None if is_over else Sandbox(context, grant, record)


async def look_for(context: Context, grant: Grant, name: str, label: str = LABEL) -> Sandbox | None:
    try:
        key = Key.of(Kind.ACTOR, check_name(name), namespace_of(grant))
    except Invalid:
        return None
    return next((present(context, grant, record, label) for record in await context.control.fetch([key])), None)


async def find(context: Context, grant: Grant, sandbox_id: str) -> Sandbox:
    """For the control plane. It may be paused."""
    if (box := await look_for(context, grant, sandbox_id)) is None:
        raise NotFound(f'The sandbox "{sandbox_id[:80]}" was not found.')
    return box


async def find_running(context: Context, grant: Grant, sandbox_id: str) -> Sandbox:
    """For a call into it, which resumes one that allows that."""
    box = await look_for(context, grant, sandbox_id)
    if box is None or deadlines.obstacle(context.control.cluster, box.record):
        raise not_running(sandbox_id)
    if crash := box.record.failure:
        raise Refused(502, f"The sandbox has crashed ({crash.reason}), and a connect tries again. {crash.message}")
    if box.pause:
        await resume(context, grant, box.key, timeout_s=START_TIMEOUT_S)
    return box


def _text_map(text: str) -> dict[str, str]:
    try:
        return msgspec.json.decode(text, type=dict[str, str])
    except msgspec.DecodeError:  # Someone has applied the actor with an annotation of their own.
        return {}
