"""Getting a task's image into Podman's store, which is the host's own and is never pruned by Berth."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct

from berth.agent.linux.disk import read_record
from berth.agent.linux.spawn import EXEC, run
from berth.agent.monitoring import progress
from berth.agent.runtimes.common import oci
from berth.agent.runtimes.common.image_access import ImageAccess, Puller
from berth.agent.runtimes.podman.options import values_of
from berth.agent.runtimes.podman.tool import Podman
from berth.model.attempts import Launch

_PULL_OPTIONS = ("--arch", "--authfile", "--cert-dir", "--os", "--platform", "--variant")
_ID = re.compile(r"(sha256:)?[0-9a-f]{12,64}")


class Config(Struct, frozen=True, rename="pascal"):
    env: tuple[str, ...] = ()
    working_dir: str = ""
    user: str = ""


class Image(Struct, frozen=True, rename="pascal"):
    id: str
    config: Config = msgspec.field(default_factory=Config)
    repo_tags: tuple[str, ...] | None = None
    repo_digests: tuple[str, ...] | None = None
    names_history: tuple[str, ...] | None = None

    @property
    def names(self) -> list[str]:
        return [name for names in (self.repo_tags, self.repo_digests, self.names_history) for name in names or ()]


def local_names(reference: str) -> list[str]:
    """Under which Podman may have it. Given a short name, it would also take that name in any other registry."""
    if _ID.fullmatch(reference) or (qualified := oci.qualified(reference)) == reference:
        return [reference]
    return [f"localhost/{reference}", qualified]


async def fetch(podman: Podman, launch: Launch, folder: Path, join: Sequence[Path], proofs: Path) -> Image:
    """The task's image, pulled unless it is already here. `folder` is private, and takes the scratch files.

    What Berth has pulled with a credential counts as here only for those who have a proof in `proofs`.
    """
    puller = Puller(launch.secrets.registry, launch.owner)
    reference, options = launch.task.image or "", launch.task.podman_options
    script, environment = f"{EXEC} </dev/null >answer", oci.tool_environment() | {"TMPDIR": "."}
    ask = partial(run, *podman.command, script=script, folder=folder, environment=environment, join=join)

    async def is_here() -> bool:
        for name in local_names(reference):
            if (outcome := await ask("image", "inspect", "--", name)).code != 0:
                continue
            names = {each for image in read_record(folder / "answer", list[Image]) or () for each in image.names}
            guards = [access for each in names if (access := ImageAccess(proofs, each)).is_known]
            if not guards or any(access.allows(puller) for access in guards):
                return True
            if policy == "never" or _ID.fullmatch(reference):
                raise oci.unusable(reference, "it is private. Name it with its registry, and give a registrySecret")
            return False
        if policy == "never":
            raise oci.failure(reference, "Podman", outcome)
        return False

    policy = ["missing", *values_of(options, "--pull")][-1]
    in_folder = reference.startswith("oci:")
    if in_folder or policy in ("always", "newer") or not await is_here():
        if in_folder:
            oci.write_view(reference, oci.digest_in_layout(reference), folder / "view")
        passed = [f"{name}={value}" for name in _PULL_OPTIONS for value in values_of(options, name)]
        passed += [option for option in options if option.startswith("--tls-verify")]
        source = "oci:view" if in_folder else oci.qualified(reference)
        access = ImageAccess(proofs, reference)
        if puller.credential and not in_folder:
            access.record(None)  # Before anybody can find it in Podman's store.
        output = progress.ToolOutput(f'Pulling image "{reference}"')
        with oci.logged_in(folder, reference, launch.secrets.registry) as login, progress.tracked(output):
            outcome = await ask("pull", "--quiet", *login, *passed, "--", source, on_spawn=output.follow)
        if outcome.code != 0:
            raise oci.failure(reference, "Podman", outcome)
        if access.is_known:
            access.record(puller)
        await ask("image", "inspect", "--", *(folder / "answer").read_text().split()[-1:])
    if not (images := read_record(folder / "answer", list[Image])):
        raise oci.unusable(reference, "Podman pulled it, and then could not describe it")
    return images[0]
