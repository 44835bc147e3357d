"""`Image`, and the store of OCI images: fetched with skopeo, unpacked with umoci, and kept by digest."""

import asyncio
import hashlib
import os
import re
import secrets
from collections.abc import AsyncIterator, Callable, Mapping, Set
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import replace

from berth.agent.host import HostError
from berth.agent.linux.disk import names_in, read_record, remove_tree
from berth.agent.linux.spawn import EXEC, missing_tools, run
from berth.agent.monitoring import progress
from berth.agent.runtimes.common import oci
from berth.agent.runtimes.common.accounts import Account
from berth.agent.runtimes.common.image_access import ImageAccess, Puller

TOOLS = ("skopeo", "umoci")

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_SCRATCH = "scratch-"
_DESCRIPTION = "image.json"
_ACCESS = "access"
_AS_GZIP = ("--dest-compress-format=gzip", "--dest-compress-level=1")
"""umoci 0.4.7 cannot read zstd layers. Those that are gzip already are copied as they are."""


class Image(Struct, frozen=True, kw_only=True):
    digest: str = ""
    """Empty for `image: host`. A built image has its base's."""
    host_paths: dict[str, str]
    """For each path in the sandbox, the host's file or folder that is shown there. Parents come first."""
    layer: str = ""
    """For a built image, the folder that lies over those. See `layered`."""
    links: dict[str, str] = {}
    files: dict[str, str] = {}
    environment: dict[str, str]
    working_folder: str
    command: tuple[str, ...] = ()
    entrypoint: tuple[str, ...] = ()
    """The start of `command`. It is known only if it was asked for."""
    uid: int = 0
    gid: int = 0
    groups: tuple[int, ...] = ()

    def run_as(self, account: Account) -> "Image":
        environment = self.environment | ({"HOME": account.home} if account.home else {})
        return replace(self, uid=account.uid, gid=account.gid, groups=account.groups, environment=environment)


class _User(Struct, rename="camel"):
    uid: int = 0
    gid: int = 0
    additional_gids: tuple[int, ...] = ()


class _Process(Struct):
    user: _User
    cwd: str
    args: tuple[str, ...] = ()
    env: tuple[str, ...] = ()

    @property
    def environment(self) -> dict[str, str]:
        return dict(entry.partition("=")[::2] for entry in self.env)


class _Mount(Struct):
    destination: str
    source: str = ""


class RuntimeConfig(Struct):
    """A bundle's `config.json`, such as umoci derives from an image."""

    process: _Process
    mounts: tuple[_Mount, ...] = ()


class _ImageSettings(Struct, rename="pascal"):
    entrypoint: tuple[str, ...] | None = None


class _Description(Struct):
    """An image's own configuration."""

    config: _ImageSettings | None = None


@dataclass
class _Pull:
    """Shared by all the starts that need one image, so that those that wait see the progress of the one that works."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    step: progress.Measure | None = None

    def begin_tool(self, activity: str) -> Callable[[int], None]:
        output = self.step = progress.ToolOutput(activity)
        return output.follow


class OciImages:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pulls: WeakValueDictionary[str, _Pull] = WeakValueDictionary()

    async def get(self, reference: str, pinned: str, puller: Puller, *, entrypoint: bool = False) -> Image:
        """The image with the pinned digest or, if there is none, the one that the reference now names.

        The server pins only what the same template, snapshot or build has run before, so that needs no new proof.
        """
        digest = pinned or await self._resolve(reference, puller.credential)
        if not _DIGEST.fullmatch(digest):
            raise oci.unusable(reference, f'"{digest[:80]}" is not a SHA-256 digest')
        pull, bundle = self._pulls.setdefault(digest, _Pull()), self._folder / _name(digest)
        with progress.tracked(lambda: pull.step() if pull.step else None):
            async with pull.lock:
                access, is_free = ImageAccess(bundle / _ACCESS, reference), bool(pinned) or reference.startswith("oci:")
                # A manifest proves nothing if it comes from another repository, which may have none of its layers.
                if not ((bundle / _DESCRIPTION if entrypoint else bundle).exists() and (is_free or access.is_known)):
                    await self._pull(pull, reference, digest, puller.credential)
                    access.record(puller)
                elif not (is_free or access.allows(puller)):
                    await self._fetch_manifest(reference, _by_digest(reference, digest), puller.credential)
                    access.record(puller)
        image = self._load(reference, digest)
        if entrypoint and (description := read_record(bundle / _DESCRIPTION, _Description)) and description.config:
            return replace(image, entrypoint=description.config.entrypoint or ())
        return image

    async def recover(self) -> None:
        for name in names_in(self._folder):
            if name.startswith(_SCRATCH):
                await remove_tree(self._folder / name)

    async def retain(self, digests: Set[str]) -> None:
        kept = {_name(digest) for digest in (*digests, *self._pulls)}
        unwanted = [name for name in names_in(self._folder) - kept if not name.startswith(_SCRATCH)]
        if unwanted:
            async with self._scratch() as scratch:
                for name in unwanted:
                    (self._folder / name).rename(scratch / name)

    async def _resolve(self, reference: str, credential: Mapping[str, str]) -> str:
        if reference.startswith("oci:"):
            return oci.digest_in_layout(reference)
        if "@" in reference:
            return reference.partition("@")[2]
        return await self._fetch_manifest(reference, f"docker://{reference}", credential)

    async def _fetch_manifest(self, reference: str, source: str, credential: Mapping[str, str]) -> str:
        """Returns its digest."""
        async with self._scratch() as scratch:
            with oci.logged_in(scratch, reference, credential) as login:
                await _tool(reference, scratch, "skopeo", "inspect", "--raw", *login, source)
            return f"sha256:{hashlib.sha256((scratch / 'output').read_bytes()).hexdigest()}"

    async def _pull(self, pull: _Pull, reference: str, digest: str, credential: Mapping[str, str]) -> None:
        async with self._scratch() as scratch:
            if reference.startswith("oci:"):
                oci.write_view(reference, digest, scratch / "view")
                source = "oci:view"
            else:
                source = _by_digest(reference, digest)
            with oci.logged_in(scratch, reference, credential) as login:
                copy = ("skopeo", "copy", "--quiet", *_AS_GZIP, *login, source, "oci:layout:image")
                await _tool(reference, scratch, *copy, on_spawn=pull.begin_tool(f'Pulling image "{reference}"'))
            await _tool(reference, scratch, "skopeo", "inspect", "--config", "oci:layout:image")
            description, bundle = (scratch / "output").rename(scratch / _DESCRIPTION), self._folder / _name(digest)
            if not bundle.exists():
                await _unpack(pull, reference, scratch)
                (scratch / "bundle").rename(bundle)
            description.rename(bundle / _DESCRIPTION)

    def _load(self, reference: str, digest: str) -> Image:
        bundle = self._folder / _name(digest)
        if not (unpacked := read_record(bundle / "config.json", RuntimeConfig)):
            raise HostError(f'The unpacked copy of image "{reference}" is damaged. Remove {bundle}.')
        process = unpacked.process
        return Image(
            digest=digest,
            host_paths={"/": str(bundle / "rootfs")},
            environment=process.environment,
            working_folder=os.path.normpath(Path("/", process.cwd)),
            command=process.args,
            uid=process.user.uid,
            gid=process.user.gid,
            groups=process.user.additional_gids,
        )

    @asynccontextmanager
    async def _scratch(self) -> AsyncIterator[Path]:
        scratch = self._folder / f"{_SCRATCH}{secrets.token_hex(8)}"
        scratch.mkdir(mode=0o700, parents=True)
        try:
            yield scratch
        finally:
            await remove_tree(scratch)


async def _unpack(pull: _Pull, reference: str, scratch: Path) -> None:
    """In two steps, since a plain `umoci unpack` goes on to read every file again, for a list that nothing uses."""
    (scratch / "bundle").mkdir(mode=0o700)
    unpack = ("umoci", "raw", "unpack", "--image=layout:image", "bundle/rootfs")
    await _tool(reference, scratch, *unpack, on_spawn=pull.begin_tool(f'Unpacking image "{reference}"'))
    describe = ("umoci", "raw", "runtime-config", "--image=layout:image", "--rootfs=bundle/rootfs")
    await _tool(reference, scratch, *describe, "bundle/config.json")
    pull.step = progress.writeback(f'Syncing image "{reference}" to disk')
    await _tool(reference, scratch, "sync", "--file-system", "bundle")


async def _tool(reference: str, scratch: Path, *command: str, on_spawn: Callable[[int], None] | None = None) -> None:
    """Run a tool on relative paths, since skopeo and umoci take a colon in a path for the start of a tag."""
    if missing_tools(command[:1]):
        raise HostError(f'Image "{reference}" needs {command[0]} on this node. Run `berth setup` as root.')
    script, environment = f"{EXEC} </dev/null >output", oci.tool_environment()
    outcome = await run(*command, script=script, folder=scratch, environment=environment, on_spawn=on_spawn)
    if outcome.code != 0:
        raise oci.failure(reference, command[0], outcome)


def _by_digest(reference: str, digest: str) -> str:
    return f"docker://{oci.split_tag(reference.partition('@')[0])[0]}@{digest}"


def _name(digest: str) -> str:
    return digest.replace(":", "-")
