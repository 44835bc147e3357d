"""The manifest: what every document that a user applies has around its spec, and what Berth asks of any."""

from functools import lru_cache
from typing import ClassVar, Literal

from msgspec import field

from berth.model.directory import Listing
from berth.model.errors import FieldPath
from berth.model.names import DEFAULT_NAMESPACE, Key, Kind
from berth.model.spec.fields import Annotations, Labels, Name, Spec
from berth.model.spec.tasks import Outbound, TaskSpec
from berth.model.spec.workloads import Condition


class Metadata(Spec, frozen=True, kw_only=True):
    name: Name
    namespace: Name = DEFAULT_NAMESPACE
    """A namespace does not need to be created."""
    labels: Labels = field(default_factory=dict)
    annotations: Annotations = field(default_factory=dict)
    """Any text that you or a tool keep with the object, up to 256 KiB in all. No selector reads it."""


class Manifest(Spec, frozen=True, kw_only=True, tag_field="kind", tag=True):
    """A kind's subclass has the kind's name."""

    confidential: ClassVar[bool] = False
    """The values in its spec are never shown."""

    api_version: Literal["berth/v1"] = "berth/v1"
    metadata: Metadata
    spec: Spec

    @property
    def kind(self) -> Kind:
        return self.key.kind

    @property
    def key(self) -> Key:
        return key_of(type(self), self.metadata.name, self.metadata.namespace)

    @property
    def shown_spec(self) -> object:
        return self.spec

    @property
    def tasks(self) -> dict[FieldPath, TaskSpec]:
        """Every task that it would run, by its path."""
        return {}

    @property
    def outbound_rules(self) -> dict[FieldPath, Outbound]:
        """Those that it cannot do without, by the path of what has each."""
        return {path: task.outbound for path, task in self.tasks.items()}

    def task_name(self, task_path: FieldPath) -> str:
        """What tells one of its `tasks` from the others, as a stage's name does. Empty for `spec.task`."""
        return ".".join(map(str, task_path[1:-1]))

    @property
    def depends_on(self) -> dict[str, Condition]:
        return {}

    @property
    def targets(self) -> list[Key]:
        """What the names to which it sends requests may mean."""
        return []

    @property
    def listing(self) -> Listing | None:
        """What nodes need so that tasks can call it by name."""
        return None

    @property
    def tcp_port(self) -> int | None:
        """A port at which every router passes plain TCP to it."""
        return None


@lru_cache(maxsize=4096)
def key_of(cls: type, name: str, namespace: str) -> Key:
    """A step of the server asks for the same few keys dozens of times."""
    return Key.of(Kind(cls.__name__), name, namespace)
