"""Where OCI images come from, for gVisor and Podman alike: folders, registries and their credentials."""

import base64
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from berth.agent.host import HostError, TaskFault
from berth.agent.linux.disk import read_record
from berth.agent.linux.spawn import TOOL_ENVIRONMENT, Outcome

_TAG = "org.opencontainers.image.ref.name"
_AUTH_FILE = "auth.json"
_DOCKER_HUB = "docker.io"
_TRANSPORT = re.compile(
    r"docker://|(oci|oci-archive|dir|docker-archive|docker-daemon|containers-storage|ostree|sif|tarball):"
)
_SETTINGS = re.compile(r"HOME|XDG_\w+|(HTTPS?|NO)_PROXY|SSL_CERT_\w+|REGISTRY_AUTH_FILE|CONTAINERS_\w+", re.IGNORECASE)


class _Entry(Struct):
    digest: str
    annotations: dict[str, str] = {}


class _Index(Struct):
    manifests: list[_Entry]


def tool_environment() -> dict[str, str]:
    """For skopeo and Podman: the agent's registry settings and proxies, and nothing else of its own."""
    return {name: value for name, value in os.environ.items() if _SETTINGS.fullmatch(name)} | TOOL_ENVIRONMENT


@contextmanager
def logged_in(folder: Path, reference: str, credential: Mapping[str, str]) -> Iterator[list[str]]:
    """The options that give a tool, run in `folder`, a credential for the image's registry and for no other."""
    if not credential:
        yield []
        return
    pair = f"{credential.get('username', '')}:{credential.get('password', '')}"
    logins = {registry_of(reference): {"auth": base64.b64encode(pair.encode()).decode()}}
    path = folder / _AUTH_FILE
    try:
        path.touch(0o600)
        path.write_bytes(msgspec.json.encode({"auths": logins}))
        yield [f"--authfile={_AUTH_FILE}"]
    finally:
        path.unlink(missing_ok=True)


def registry_of(reference: str) -> str:
    return _named_registry(reference.removeprefix("docker://")) or _DOCKER_HUB


def qualified(reference: str) -> str:
    """A name with no registry is Docker Hub's, as it is to Docker, Kubernetes and skopeo. Podman assumes none."""
    if _TRANSPORT.match(reference) or _named_registry(reference):
        return reference
    return f"{_DOCKER_HUB}/{reference if '/' in reference else f'library/{reference}'}"


def _named_registry(name: str) -> str | None:
    first, slash, _ = name.partition("/")
    return first if slash and (first == "localhost" or "." in first or ":" in first) else None


def digest_in_layout(reference: str) -> str:
    layout, tag = split_tag(reference.removeprefix("oci:"))
    if not (index := read_record(Path(layout, "index.json"), _Index)):
        raise unusable(reference, f"{layout} is not an OCI layout, having no valid index.json")
    if not tag and len(index.manifests) == 1:
        return index.manifests[0].digest
    tags = {entry.annotations.get(_TAG): entry.digest for entry in index.manifests}
    if digest := tags.get(tag or "latest"):
        return digest
    known = ", ".join(sorted(filter(None, tags))[:20]) or "none"
    raise unusable(reference, f'it has no tag "{tag or "latest"}". Its tags are: {known}')


def write_view(reference: str, digest: str, view: Path) -> None:
    """Write a layout that names only `digest`, for skopeo can pick from a layout by tag alone."""
    blobs = Path(split_tag(reference.removeprefix("oci:"))[0], "blobs")
    blob = blobs / digest.replace(":", "/")
    if (manifest := read_record(blob, dict[str, Any])) is None:
        raise unusable(reference, f"it does not hold {digest}")
    usual_type = f"application/vnd.oci.image.{'index' if 'manifests' in manifest else 'manifest'}.v1+json"
    entry = {"mediaType": manifest.get("mediaType", usual_type), "digest": digest, "size": blob.stat().st_size}
    view.mkdir()
    (view / "blobs").symlink_to(blobs)
    (view / "index.json").write_bytes(msgspec.json.encode({"schemaVersion": 2, "manifests": [entry]}))


def split_tag(text: str) -> tuple[str, str]:
    name, colon, tag = text.rpartition(":")
    return (name, tag) if colon and "/" not in tag else (text, "")


def failure(reference: str, tool: str, outcome: Outcome) -> HostError:
    if "no space left on device" in outcome.output.lower():
        return HostError(f'Image "{reference}" does not fit on the disk: {outcome.summary}')
    return unusable(reference, f"{tool} says: {outcome.summary}")


def unusable(reference: str, why: str) -> HostError:
    return TaskFault(f'Image "{reference}" cannot be used: {why.rstrip(".")}.')
