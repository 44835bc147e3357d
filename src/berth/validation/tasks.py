"""What a task must obey, which depends on its runtime and on what its workload does with it."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from berth.model.errors import FieldPath, Invalid
from berth.model.images import ImageReference, is_built
from berth.model.quantities import seconds
from berth.model.runtimes import default_runtime
from berth.model.spec.tasks import HOST_IMAGE, OWN_FIELDS, CompanionSpec, Probe, Reference, TaskSpec
from berth.validation.cpus import check_companions_parts, check_pinning, refuse_options
from berth.validation.paths import check_paths
from berth.validation.sandboxes import check_sandbox_fields
from berth.validation.volumes import check_volumes
from berth.validation.wording import quoted, within

VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
_EXPANSION = re.compile(rf"(?<!\$)\$\(({VARIABLE.pattern})\)")
_IMAGE = re.compile(r"oci:/.{0,4000}|(?!oci:)[A-Za-z0-9][A-Za-z0-9._:/@-]{0,511}")
_URL_PATH = re.compile(r"/[!-~]{0,2000}")
_ACCOUNT = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,31}"
_USER = re.compile(rf"{_ACCOUNT}(?::{_ACCOUNT})?")

_MAX_ARGUMENT_BYTES = 128 * 1024 - 1  # Linux's own bound.
MAX_PER_LIST = 16
_SINGLE_CONTAINER_OPTIONS = ("--name", "--pod", "--entrypoint")


def check_task(task: TaskSpec, *, suspends: bool = False, probed: bool = False) -> TaskSpec:
    """The task with its runtime and image filled in. The path in a refusal starts at the workload's spec.

    `suspends` says that it lives on in snapshots, and `probed` that its node checks on it while it runs.
    """
    with within(("task",)):
        if task.live and not probed:
            raise Invalid("only a Service or a Stream has a liveness probe. Remove it.", path=("live",))
        usual = default_runtime(
            saved=suspends,
            on_host_image=task.image == HOST_IMAGE or is_built(task.image),
            has_image=task.image is not None,
        )
        task = _check_companions(_check_one(replace(task, runtime=task.runtime or usual), suspends), suspends)
        check_volumes(task, lasting=probed)
        return task


def _check_one(task: TaskSpec, suspends: bool) -> TaskSpec:
    """The rules for a task's own program, which hold for each of its companions too."""
    if suspends:
        _check_can_suspend(task)
    elif task.actor_file is not None:
        raise Invalid('only an ActorTemplate has "actorFile". Remove it.', path=("actorFile",))
    task = check_sandbox_fields(replace(task, image=_image(task)), suspends)
    _check_program(task)
    check_environment(task.env)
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
        hint = 'Use "volumes" or "files", or put the data in the image.'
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
    if is_built(task.image) and not can.host_image:
        raise Invalid(f"the {task.runtime} runtime cannot run a built image. Write `runtime: gvisor`.", path=("image",))
    if is_built(task.image) and not ImageReference.parse(task.image):
        hint = "Write built:NAME, with a name that `berth get images` lists."
        raise Invalid(f"{quoted(task.image)} is not a built image. {hint}", path=("image",))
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
    if task.startup and not task.passive:
        raise Invalid("only a passive actor has this. Remove it, or write `passive: true`.", path=("startup",))
    _check_command(task.startup, ("startup",))
    if task.args and (task.processes or task.passive):
        raise Invalid("the task has no one command for these to follow. Remove them.", path=("args",))
    for index, argument in enumerate(task.args):
        _check_argument(argument, ("args", index))
    if task.user is not None and not _USER.fullmatch(task.user):
        hint = "Write a name or a number, with a group if need be: www-data, 1000 or 1000:1000."
        raise Invalid(f"{quoted(task.user)} is not a user. {hint}", path=("user",))
    if task.command_user is not None and not re.fullmatch(_ACCOUNT, task.command_user):
        raise Invalid(f"{quoted(task.command_user)} is not an account's name. Write one.", path=("commandUser",))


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


def check_environment(env: Mapping[str, str | Reference]) -> None:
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


# Init programs and companions.


def _check_companions(task: TaskSpec, suspends: bool) -> TaskSpec:
    """The task, which `_check_one` has passed, with its other programs' images and paths filled in."""
    if not (task.init or task.companions):
        return task
    _check_lists(task)
    _check_can_have_company(task)
    check_companions_parts(task)
    checked = []
    for path, companion in task.others.items():
        with within(path):
            checked.append(_companion(task, companion, suspends))
    task = replace(task, init=tuple(checked[: len(task.init)]), companions=tuple(checked[len(task.init) :]))
    if not task.runtime_can.own_root:
        _check_one_folder_holds_all(task)
    return task


def _check_lists(task: TaskSpec) -> None:
    for field, listed in {"init": task.init, "companions": task.companions}.items():
        if len(listed) > MAX_PER_LIST:
            raise Invalid(f"there are {len(listed)} programs. Use {MAX_PER_LIST} at most.", path=(field,))
    names: set[str] = set()
    for path, companion in task.others.items():
        if companion.name.lower() in names:
            raise Invalid(f"two programs are named {quoted(companion.name)}. Rename one.", path=(*path, "name"))
        names.add(companion.name.lower())
        if companion.sidecar and path[0] == "init":
            cause = "an init program must end before the task starts, and a sidecar runs on"
            raise Invalid(f'{cause}. Move it to "companions".', path=(*path, "sidecar"))


def _check_can_have_company(task: TaskSpec) -> None:
    field = "init" if task.init else "companions"
    processes = task.processes and not task.runtime_can.container_engine
    for other, given in {"processes": processes, "passive": task.passive, "durable": task.durable}.items():
        if given:
            raise Invalid(f'a task cannot have both "{field}" and "{other}". Remove one.', path=(field,))
    cause = f'cannot be used with "{field}", since the options go to every container'
    refuse_options(task, _SINGLE_CONTAINER_OPTIONS, cause)


def _companion(task: TaskSpec, companion: CompanionSpec, suspends: bool) -> CompanionSpec:
    if companion.image is None:
        companion = replace(companion, image=task.image)
    if not task.runtime_can.own_root:
        if companion.user not in (None, task.user):
            cause = "plain processes share one private folder, and so the task's user"
            raise Invalid(f"{cause}. Remove this, or use gVisor or Podman.", path=("user",))
        companion = replace(companion, user=task.user)
    own = {name: getattr(companion, name) for name in OWN_FIELDS}
    alone = _check_one(replace(task, ready=None, live=None, registry_secret=None, processes=(), **own), suspends)
    return replace(companion, name=companion.name.lower(), **{name: getattr(alone, name) for name in OWN_FIELDS})


def _check_one_folder_holds_all(task: TaskSpec) -> None:
    """Plain processes may each ask for the same thing at a path, but not for different things."""
    whole, scratch = replace(task, scratch={}), {path: name for name, path in task.scratch.items()}
    for path, each in task.others.items():
        its_scratch = {place: name for name, place in each.scratch.items()}
        clashes = [place for place, text in each.files.items() if whole.files.get(place, text) != text]
        clashes += [place for place, text in each.binary_files.items() if whole.binary_files.get(place, text) != text]
        clashes += [place for place, name in its_scratch.items() if scratch.get(place, name) != name]
        cause = "plain processes share one working folder"
        if clashes:
            raise Invalid(f"{cause}, and another has something else at {quoted(clashes[0])}. Move one.", path=path)
        scratch |= its_scratch
        whole = replace(
            whole,
            files=whole.files | each.files,
            binary_files=whole.binary_files | each.binary_files,
            mounts=tuple(dict.fromkeys((*whole.mounts, *each.mounts))),
            volumes=tuple({(its.path, its.key): its for its in (*whole.volumes, *each.volumes)}.values()),
            scratch={str(index): place for index, place in enumerate(scratch)},
        )
        try:
            check_paths(whole)
        except Invalid as error:
            raise Invalid(f"{cause}, in which {error.message}", path=path) from None
