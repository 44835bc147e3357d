"""What a task's init programs and companions must obey, beyond the rules for any task's program."""

from collections.abc import Callable

from msgspec.structs import replace

from berth.model.errors import Invalid
from berth.model.spec.tasks import OWN_FIELDS, CompanionSpec, TaskSpec
from berth.validation.cpus import check_companions_parts, refuse_options
from berth.validation.paths import check_paths
from berth.validation.wording import quoted, within

MAX_PER_LIST = 16

_SINGLE_CONTAINER_OPTIONS = ("--name", "--pod", "--entrypoint")


def check_companions(task: TaskSpec, check_one: Callable[[TaskSpec], TaskSpec]) -> TaskSpec:
    """The task, which `check_one` has passed, with its other programs' images and paths filled in."""
    if not (task.init or task.companions):
        return task
    _check_lists(task)
    _check_can_have_company(task)
    check_companions_parts(task)
    checked = []
    for path, companion in task.others.items():
        with within(path):
            checked.append(_companion(task, companion, check_one))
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


def _companion(task: TaskSpec, companion: CompanionSpec, check_one: Callable[[TaskSpec], TaskSpec]) -> CompanionSpec:
    if companion.image is None:
        companion = replace(companion, image=task.image)
    if not task.runtime_can.own_root:
        if companion.user not in (None, task.user):
            cause = "plain processes share one private folder, and so the task's user"
            raise Invalid(f"{cause}. Remove this, or use gVisor or Podman.", path=("user",))
        companion = replace(companion, user=task.user)
    own = {name: getattr(companion, name) for name in OWN_FIELDS}
    alone = check_one(replace(task, ready=None, live=None, registry_secret=None, processes=(), **own))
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
            scratch={str(index): place for index, place in enumerate(scratch)},
        )
        try:
            check_paths(whole)
        except Invalid as error:
            raise Invalid(f"{cause}, in which {error.message}", path=path) from None
