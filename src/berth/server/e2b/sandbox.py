"""A sandbox: the actor that it is, what its annotations keep of E2B's settings, and how a call finds it."""

from dataclasses import dataclass
from functools import cached_property

import msgspec

from berth.kinds.actor.record import ActorRecord
from berth.model.errors import Invalid, NotFound
from berth.model.names import Key, Kind, check_name
from berth.server.auth.grants import Grant
from berth.server.e2b.credentials import namespace_of
from berth.server.e2b.wire import not_running
from berth.server.operations.base import Context

ENVD_VERSION = "0.6.4"
"""Clients turn their features on by it."""
DEFAULT_USER = "user"

LABEL = "e2b/sandbox"
"""Only an actor that has it is a sandbox."""
METADATA, ENV = "e2b/metadata", "e2b/env"
"""Annotations, in JSON. The second is sealed, since variables often hold keys."""
USER, WORKDIR = "e2b/user", "e2b/workdir"
"""Annotations that a sandbox takes from its template."""


@dataclass
class Sandbox:
    """As one caller may use it. Operations take `grant` and `key`."""

    context: Context
    grant: Grant
    record: ActorRecord
    """Only to be read."""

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
    def user(self) -> str:
        """For a call that names none."""
        return self.annotations.get(USER, DEFAULT_USER)

    @property
    def workdir(self) -> str | None:
        """None is the user's home."""
        return self.annotations.get(WORKDIR)

    @cached_property
    def env(self) -> dict[str, str]:
        """Its `envVars`. They go with each command, and not into its actor's spec, so it can take a warm instance."""
        sealed = self.annotations.get(ENV)
        return _text_map(self.context.keyring.decrypt(self.key.namespace, sealed)) if sealed else {}

    @property
    def metadata(self) -> dict[str, str]:
        return _text_map(self.annotations.get(METADATA, "{}"))


def is_sandbox(record: object) -> bool:
    return isinstance(record, ActorRecord) and not record.deleting and LABEL in record.manifest.metadata.labels


async def find(context: Context, grant: Grant, sandbox_id: str) -> Sandbox:
    """For the control plane. It may be paused."""
    missing = NotFound(f'The sandbox "{sandbox_id[:80]}" was not found.')
    try:
        key = Key.of(Kind.ACTOR, check_name(sandbox_id), namespace_of(grant))
    except Invalid:
        raise missing from None
    for record in filter(is_sandbox, await context.control.fetch([key])):
        assert isinstance(record, ActorRecord)
        return Sandbox(context, grant, record)
    raise missing


async def find_running(context: Context, grant: Grant, sandbox_id: str) -> Sandbox:
    """For a call into it. It may be asleep, which a client cannot tell."""
    try:
        return await find(context, grant, sandbox_id)
    except NotFound:
        raise not_running(sandbox_id) from None


def _text_map(text: str) -> dict[str, str]:
    try:
        return msgspec.json.decode(text, type=dict[str, str])
    except msgspec.DecodeError:  # Someone has applied the actor with an annotation of their own.
        return {}
