"""What only a gVisor sandbox can be asked for: outbound rules, limits, a durable folder, and no program at all."""

from msgspec.structs import replace

from berth.model.errors import Invalid
from berth.model.quantities import MEMORY, amount
from berth.model.spec.tasks import Bounds, Outbound, TaskSpec
from berth.validation.paths import durable_path
from berth.validation.wording import quoted, within

MAX_KERNELS = 8
MIN_LIMIT_BYTES = 2**20


def check_bounds(bounds: Bounds) -> Bounds:
    for field, text in {"memory": bounds.memory, "disk": bounds.disk}.items():
        with within((field,)):
            if text is not None and amount(MEMORY, text) < MIN_LIMIT_BYTES:
                raise Invalid(f"{quoted(text)} is too few bytes. Write 1Mi or more.")
    return bounds


def check_sandbox_fields(task: TaskSpec, suspends: bool) -> TaskSpec:
    for_actors = {"passive": task.passive, "durable": task.durable is not None}
    for_actors["commandUser"] = task.command_user is not None
    for field, asked in for_actors.items():
        if asked and not suspends:
            raise Invalid(f'only an ActorTemplate has "{field}". Remove it.', path=(field,))
    limit, set_aside = task.limits.memory, task.resources.get(MEMORY)
    if limit and set_aside and amount(MEMORY, limit) < amount(MEMORY, set_aside):
        cause = f"{quoted(limit)} is less than the {set_aside} that resources.memory sets aside"
        raise Invalid(f"{cause}. Raise this, or lower that.", path=("limits", "memory"))
    can = task.runtime_can
    unmet = {field: asked and not can.isolated for field, asked in for_actors.items()}
    unmet["outbound"] = task.outbound != Outbound() and not can.own_network
    unmet["calls"] = bool(task.calls) and not can.own_root
    unmet["limits"] = replace(task.limits, memory=None) != Bounds() and not can.enforces_limits
    for field, is_unmet in unmet.items():
        if is_unmet:
            hint = "Write `runtime: gvisor`, or remove it."
            raise Invalid(f'the {task.runtime} runtime cannot honour "{field}". {hint}', path=(field,))
    for field, given in {"command": task.command, "processes": task.processes, "ready": task.ready}.items():
        if given and task.passive:
            raise Invalid('a passive actor has no program of its own. Remove this, or "passive".', path=(field,))
    if task.kernels and not task.passive:
        raise Invalid('only a passive actor starts kernels ahead. Remove this, or add "passive".', path=("kernels",))
    if len(task.kernels) > MAX_KERNELS or not all(0 < len(each) <= 64 for each in task.kernels):
        raise Invalid(f"write up to {MAX_KERNELS} names of languages, such as [python].", path=("kernels",))
    return task if task.durable is None else replace(task, durable=durable_path(task.durable))
