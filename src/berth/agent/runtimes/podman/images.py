"""Getting a task's image into Podman's store, which is the host's own and is never pruned by Berth."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from berth.agent.linux.disk import read_record
from berth.agent.linux.spawn import BECOME, run
from berth.agent.runtimes import oci
from berth.agent.runtimes.podman.options import values_of
from berth.agent.runtimes.podman.tool import Podman
from berth.model.attempts import Launch

_PULL_OPTIONS = ("--arch", "--authfile", "--cert-dir", "--os", "--platform", "--variant")


class Config(Struct, frozen=True, rename="pascal"):
    env: tuple[str, ...] = ()
    working_dir: str = ""


class Image(Struct, frozen=True, rename="pascal"):
    id: str
    config: Config = msgspec.field(default_factory=Config)


async def fetch(podman: Podman, launch: Launch, folder: Path, join: Sequence[Path]) -> Image:
    """The task's image, pulled unless it is already here. `folder` is private, and takes the scratch files."""
    reference, options = launch.task.image or "", launch.task.podman_options

    async def ask(*arguments: str) -> bool:
        outcome = await run(
            *podman.command,
            *arguments,
            script=f"{BECOME} </dev/null >answer",
            folder=folder,
            environment=oci.tool_environment() | {"TMPDIR": "."},
            join=join,
        )
        if outcome.code != 0 and (arguments[0] == "pull" or policy == "never"):
            raise oci.failure(reference, "Podman", outcome)
        return outcome.code == 0

    policy = ["missing", *values_of(options, "--pull")][-1]
    in_folder = reference.startswith("oci:")
    if in_folder or policy in ("always", "newer") or not await ask("image", "inspect", "--", reference):
        if in_folder:
            oci.write_view(reference, oci.digest_in_layout(reference), folder / "view")
        passed = [f"{name}={value}" for name in _PULL_OPTIONS for value in values_of(options, name)]
        passed += [option for option in options if option.startswith("--tls-verify")]
        with oci.logged_in(folder, reference, launch.secrets.registry) as login:
            await ask("pull", "--quiet", *login, *passed, "--", "oci:view" if in_folder else reference)
        await ask("image", "inspect", "--", *(folder / "answer").read_text().split()[-1:])
    if not (images := read_record(folder / "answer", list[Image])):
        raise oci.unusable(reference, "Podman pulled it, and then could not describe it")
    return images[0]
