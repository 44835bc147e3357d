"""The manifests of sandboxes and snapshots, and the templates that they name."""

from berth.formats.native import read_documents, write_document
from berth.kinds.actor.built_in import built_in
from berth.kinds.actor.record import TemplateRecord
from berth.kinds.actor.spec import Actor, ActorTemplate
from berth.model.names import API_VERSION, Key, Kind
from berth.server.e2b.control.settings import Document
from berth.server.e2b.sandbox import Sandbox
from berth.server.e2b.template_names import DEFAULT_TAG, Tagged
from berth.server.e2b.wire import unsupported
from berth.server.operations.base import Context

TEMPLATES_EXPIRY = {"lifetime": None, "deleteAfterIdle": None}


def plain_name(template_id: str) -> str:
    return template_id.lower().removesuffix(":default")


def find_template(context: Context, namespace: str, template_id: str) -> ActorTemplate | None:
    name, _, tag = template_id.lower().partition(":")
    key = Tagged(name, tag or DEFAULT_TAG).key(namespace)
    record = context.control.cluster.get(TemplateRecord, key)
    return record.manifest if record and not record.deleting else built_in(key)


def actor(key: Key, labels: dict[str, str], annotations: dict[str, str], spec: Document) -> Document:
    metadata = {"name": key.name, "namespace": key.namespace, "labels": labels, "annotations": annotations}
    return {"apiVersion": API_VERSION, "kind": Kind.ACTOR, "metadata": metadata, "spec": spec}


def fork_of(source: Sandbox, name: str, label: str, annotations: dict[str, str], changes: Document) -> Actor:
    if source.record.manifest.spec.volumes:
        raise unsupported("a fork or a snapshot of a sandbox that has volumeMounts, since a volume has one writer")
    spec = write_document(source.record.manifest)["spec"] | changes
    (manifest,) = read_documents([actor(source.key._replace(name=name), {label: ""}, annotations, spec)])
    assert isinstance(manifest, Actor)
    return manifest
