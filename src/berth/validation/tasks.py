"""What a task must obey, which depends on its runtime and on what its workload does with it."""

import re
from functools import partial

from msgspec.structs import replace

from berth.model.errors import FieldPath, Invalid
from berth.model.quantities import seconds
from berth.model.runtimes import default_runtime
from berth.model.spec.tasks import HOST_IMAGE, Probe, Reference, TaskSpec
from berth.validation.companions import check_companions
from berth.validation.cpus import check_pinning
from berth.validation.paths import check_paths
from berth.validation.sandboxes import check_sandbox_fields
from berth.validation.wording import quoted, within

VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
_EXPANSION = re.compile(rf"(?<!\$)\$\(({VARIABLE.pattern})\)")
_IMAGE = re.compile(r"oci:/.{0,4000}|(?!oci:)[A-Za-z0-9][A-Za-z0-9._:/@-]{0,511}")
_URL_PATH = re.compile(r"/[!-~]{0,2000}")
_ACCOUNT = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,31}"
_USER = re.compile(rf"{_ACCOUNT}(?::{_ACCOUNT})?")

_MAX_ARGUMENT_BYTES = 128 * 1024 - 1  # Linux's own bound.


def check_task(task: TaskSpec, *, suspends: bool = False, probed: bool = False) -> TaskSpec:
    """The task with its runtime and image filled in. The path in a refusal starts at the workload's spec.

    `suspends` says that it lives on in snapshots, and `probed` that its node checks on it while it runs.
    """
    with within(("task",)):
        if task.live and not probed:
            raise Invalid("only a Service or a Stream has a liveness probe. Remove it.", path=("live",))
        usual = default_runtime(
            saved=suspends, on_host_image=task.image == HOST_IMAGE, has_image=task.image is not None
        )
        check_one = partial(_check_one, suspends=suspends)
        return check_companions(check_one(replace(task, runtime=task.runtime or usual)), check_one)


def _check_one(task: TaskSpec, suspends: bool) -> TaskSpec:
    """The rules for a task's own program, which hold for each of its companions too."""
    if suspends:
        _check_can_suspend(task)
    elif task.actor_file is not None:
        raise Invalid('only an ActorTemplate has "actorFile". Remove it.', path=("actorFile",))
    task = check_sandbox_fields(replace(task, image=_image(task)), suspends)
    _check_program(task)
    _check_environment(task.env)
    _check_secrets_stay_off_commands(task)
    _check_podman_fields(task)
    return check_paths(check_pinning(task))


def check_probe(probe: Probe) -> Probe:
    if (probe.http is not None) + probe.tcp + bool(probe.exec) != 1:
        raise Invalid("a probe asks in one way. Write {http: /path}, {tcp: true} or {exec: [program]}.")
    if probe.http is not None:
        check_url_path(probe.http, ("http",))
    _check_command(probe.exec, ("exec",))
    check_above_zero({"every": probe.every, "timeout": probe.timeout})
    return probe


def check_url_path(text: str, path: FieldPath) -> None:
    if not _URL_PATH.fullmatch(text):
        hint = "Write one such as /healthz, in ASCII and without spaces; the port is the task's own."
        raise Invalid(f"{quoted(text)} is not a URL's path. {hint}", path=path)


def check_above_zero(durations: dict[str, str | None]) -> None:
    for field, text in durations.items():
        if text is not None and seconds(text) <= 0:
            raise Invalid(f'"{text}" leaves no time. Write a duration above zero.', path=(field,))


def _check_can_suspend(task: TaskSpec) -> None:
    if not task.runtime_can.saves_files:
        hint = "Write `runtime: gvisor`, which runs the same images."
        raise Invalid(f"{str(task.runtime).title()} cannot suspend an actor. {hint}", path=("runtime",))
    if task.mounts:
        hint = 'Use "files", or put the data in the image.'
        raise Invalid(f"an actor's snapshot cannot hold a folder of the host. {hint}", path=("mounts",))
    if task.api and not task.runtime_can.isolated:
        cause = "a token ends with its attempt, and only a sandbox is handed a new one when it wakes"
        raise Invalid(f"{cause}. Remove it, or write `runtime: gvisor`.", path=("api",))


def _image(task: TaskSpec) -> str | None:
    can = task.runtime_can
    if can.own_root and not can.host_image and task.image in (None, HOST_IMAGE):
        hint = f"Name one such as registry.example/app:1, or write `runtime: gvisor` for `image: {HOST_IMAGE}`."
        raise Invalid(f"{str(task.runtime).title()} needs an OCI image. {hint}", path=("image",))
    if task.image is None:
        return HOST_IMAGE if can.host_image else None
    if not can.own_root:
        hint = "Write `runtime: gvisor` or `runtime: podman`, or remove the image."
        raise Invalid(f"the {task.runtime} runtime takes no image. {hint}", path=("image",))
    if not (_IMAGE.fullmatch(task.image) and task.image.isprintable()):
        hint = f"Write {HOST_IMAGE}, a reference such as registry.example/app:1, or oci:/absolute/folder."
        raise Invalid(f"{quoted(task.image)} is not an image. {hint}", path=("image",))
    return task.image


def _check_program(task: TaskSpec) -> None:
    if task.image in (None, HOST_IMAGE):
        if not (task.command or task.processes or task.passive):
            hint = "Write a list such as [python3, app.py]."
            raise Invalid(f"only an OCI image brings a command of its own. {hint}", path=("command",))
        if task.registry_secret:
            hint = "Name an image such as registry.example/app:1, or remove this."
            raise Invalid(f"the task has no image to fetch from a registry. {hint}", path=("registrySecret",))
    for path, command in _commands(task).items():
        _check_command(command, path)
    if task.args and (task.processes or task.passive):
        raise Invalid("the task has no one command for these to follow. Remove them.", path=("args",))
    for index, argument in enumerate(task.args):
        _check_argument(argument, ("args", index))
    if task.user is not None and not _USER.fullmatch(task.user):
        hint = "Write a name or a number, with a group if need be: www-data, 1000 or 1000:1000."
        raise Invalid(f"{quoted(task.user)} is not a user. {hint}", path=("user",))


def _commands(task: TaskSpec) -> dict[FieldPath, tuple[str, ...]]:
    commands: dict[FieldPath, tuple[str, ...]] = {("command",): task.command}
    for index, process in enumerate(task.processes):
        commands["processes", index, "command"] = process.command
    return commands


def _check_command(command: tuple[str, ...], path: FieldPath) -> None:
    if command and not command[0].strip():
        raise Invalid("the program's name is empty. Name the program first.", path=(*path, 0))
    for index, argument in enumerate(command):
        _check_argument(argument, (*path, index))


def _check_argument(text: str, path: FieldPath) -> None:
    if len(text.encode()) > _MAX_ARGUMENT_BYTES:
        raise Invalid('Linux passes a program no text of 128 KiB or more. Put it in "files".', path=path)


def _check_environment(env: dict[str, str | Reference]) -> None:
    for name, value in env.items():
        if not VARIABLE.fullmatch(name):
            hint = 'Use letters, digits and "_", and do not start with a digit.'
            raise Invalid(f"{quoted(name)} is not a variable's name. {hint}", path=("env", name))
        if isinstance(value, str):
            _check_argument(f"{name}={value}", ("env", name))
    hint = "Write 1 to 65535, or leave it out and Berth picks one."
    match env.get("PORT"):
        case Reference():
            cause = "Berth places a task by its port, so it cannot come from a Config or a Secret"
            raise Invalid(f"{cause}. {hint}", path=("env", "PORT"))
        case str(port) if not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 2**16):
            raise Invalid(f"{quoted(port)} is not a port. {hint}", path=("env", "PORT"))


def _check_secrets_stay_off_commands(task: TaskSpec) -> None:
    secrets = {name for name, value in task.env.items() if isinstance(value, Reference) and value.secret}
    commands: dict[FieldPath, tuple[str, ...]] = {
        **_commands(task),
        ("args",): task.args,
        ("ready", "exec"): task.ready.exec if task.ready else (),
        ("live", "exec"): task.live.exec if task.live else (),
    }
    for path, command in commands.items():
        for index, argument in enumerate(command):
            if exposed := secrets.intersection(_EXPANSION.findall(argument)):
                cause = f"{quoted(min(exposed))} comes from a Secret, and anyone on the host can read a command line"
                raise Invalid(f"{cause}. Have the program read the variable, or a file.", path=(*path, index))


def _check_podman_fields(task: TaskSpec) -> None:
    if not task.runtime_can.container_engine:
        if task.ports:
            hint = "Listen on $PORT, which the router reaches, or write `runtime: podman`."
            raise Invalid(f"only Podman maps ports. {hint}", path=("ports",))
        if task.podman_options:
            hint = "Remove them, or write `runtime: podman`."
            raise Invalid(f"the {task.runtime} runtime takes no Podman options. {hint}", path=("podmanOptions",))
    taken: set[int] = set()
    for index, mapping in enumerate(task.ports):
        if mapping.host in taken:
            raise Invalid(f"{mapping.host} is mapped twice. Choose another.", path=("ports", index, "host"))
        taken.add(mapping.host)
    for index, option in enumerate(task.podman_options):
        _check_argument(option, ("podmanOptions", index))
