"""What a stream must obey: its stages, how they are watched and scaled, its parameters and its schedule."""

import math
import re

from msgspec.structs import replace

from berth.kinds.stream.spec import Autoscale, Pace, ScalingRule, Stage, Stream, StreamSpec
from berth.model.api.streams import MAX_METRIC_CHARS, MAX_STAGES, parameter_variable
from berth.model.errors import FieldPath, Invalid
from berth.model.quantities import MEMORY, amount, seconds
from berth.model.spec.workloads import Heartbeat
from berth.validation.labels import check_key
from berth.validation.rules import Rules
from berth.validation.schedules import checked_schedule
from berth.validation.tasks import check_above_zero, check_task, check_url_path
from berth.validation.volumes import check_one_writer
from berth.validation.wording import quoted

_MAX_WORKERS = 1000
_MAX_RULES = 16
_MAX_PARAMETERS = 256
# They share one variable as JSON, where a byte may take six, and Linux passes none of 128 KiB.
_MAX_PARAMETER_BYTES = 16 * 1024
_MIN_EVERY_S = 0.1
_DECIMAL = re.compile(r"[+-]?(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][+-]?[0-9]{1,3})?")
_PACE = re.compile(r"([0-9]{1,9})(%?)")
_PARAMETER = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,62}")
_TOLD_IN_HEARTBEATS = ("rate", "dropRate", "custom")


def check_heartbeat(heartbeat: Heartbeat) -> Heartbeat:
    check_url_path(heartbeat.http, ("http",))
    _check_interval(heartbeat.every)
    if seconds(heartbeat.timeout) <= seconds(heartbeat.every):
        cause = f'a worker that is asked every {heartbeat.every} would always seem hung after "{heartbeat.timeout}"'
        raise Invalid(f'{cause}. Write several times "every".', path=("timeout",))
    return heartbeat


def _check_interval(every: str) -> None:
    if seconds(every) < _MIN_EVERY_S:
        raise Invalid(f'"{every}" is too often. Write 100ms or more.', path=("every",))


def check_scaling_rule(rule: ScalingRule) -> ScalingRule:
    if rule.metric != "custom" and rule.name is not None:
        raise Invalid("only a custom metric has a name. Remove it, or write `metric: custom`.", path=("name",))
    if rule.metric == "custom" and not 0 < len(rule.name or "") <= MAX_METRIC_CHARS:
        hint = f"Write the one that the workers report, of 1 to {MAX_METRIC_CHARS} characters."
        raise Invalid(f"a custom metric needs a name. {hint}", path=("name",))
    above, below = _threshold(rule.above, "above"), _threshold(rule.below, "below")
    if above is None and below is None:
        raise Invalid('this rule never fires. Add "above" to gain workers, "below" to lose them, or both.')
    if above is not None and below is not None and below >= above:
        cause = "the stage would grow and shrink by turns"
        raise Invalid(f'{cause}. Write less than "above", which is {rule.above}.', path=("below",))
    if rule.count > rule.of:
        cause = f"{rule.count} of the last {rule.of} readings can never be past a threshold"
        raise Invalid(f'{cause}. Write {rule.of} or less, or raise "of".', path=("count",))
    return rule


def _threshold(text: str | None, field: str) -> float | None:
    if text is None:
        return None
    if not (_DECIMAL.fullmatch(text) and math.isfinite(float(text))):
        raise Invalid(f"{quoted(text)} is not a number. Write one such as 80 or 0.5, with no unit.", path=(field,))
    return float(text)


def check_autoscale(autoscale: Autoscale) -> Autoscale:
    if autoscale.min > autoscale.max:
        raise Invalid(f'{autoscale.min} is above "max". Write {autoscale.max} or less.', path=("min",))
    if not 0 < len(autoscale.rules) <= _MAX_RULES:
        hint = f"Write 1 to {_MAX_RULES}, such as {{metric: cpu, above: 80, below: 30}}."
        raise Invalid(f"there are {len(autoscale.rules)} rules. {hint}", path=("rules",))
    _check_interval(autoscale.every)
    check_above_zero({"coolDown": autoscale.cool_down})
    return autoscale


def check_stage(stage: Stage) -> Stage:
    stage = replace(stage, name=stage.name.lower(), task=check_task(stage.task, probed=True))
    if stage.spread_by is not None:
        check_key(stage.spread_by, "label", ("spreadBy",))
    if scaling := stage.autoscale:
        if not scaling.min <= stage.workers <= scaling.max:
            cause = f'{stage.workers} is outside the bounds in "autoscale"'
            raise Invalid(f"{cause}. Write {scaling.min} to {scaling.max}: the size to start at.", path=("workers",))
        for index, rule in enumerate(scaling.rules):
            _check_measurable(rule, stage, ("autoscale", "rules", index, "metric"))
    return stage


def _check_measurable(rule: ScalingRule, stage: Stage, path: FieldPath) -> None:
    if rule.metric == "memory" and not amount(MEMORY, stage.task.resources.get(MEMORY, "0")):
        cause = "memory is measured in per cent of the request, and the task makes none"
        raise Invalid(f"{cause}. Add `resources: {{memory: QUANTITY}}` to it.", path=path)
    if rule.metric in _TOLD_IN_HEARTBEATS and stage.heartbeat is None:
        cause = "workers tell this metric in their heartbeats, and the stage asks for none"
        raise Invalid(f"{cause}. Add `heartbeat: {{}}` to it.", path=path)


def check_pace(pace: Pace) -> Pace:
    match = _PACE.fullmatch(pace.workers)
    if not match or int(match[1]) == 0 or (match[2] and int(match[1]) > 100):
        hint = "Write a whole number above zero, or 1% to 100%."
        raise Invalid(f"{quoted(pace.workers)} is not a number of workers. {hint}", path=("workers",))
    check_above_zero({"every": pace.every})
    return pace


def check_stream(spec: StreamSpec) -> StreamSpec:
    _check_stages(spec)
    most = (stage.autoscale.max if stage.autoscale else stage.workers for stage in spec.stages)
    tasks = ((("stages", index, "task"), spec.stages[index].task, count) for index, count in enumerate(most))
    check_one_writer(tasks, "workers")
    _check_parameters(spec.parameters)
    check_above_zero({"timeLimit": spec.time_limit, "endWhenUnwatched": spec.end_when_unwatched})
    return replace(spec, **checked_schedule(spec.schedule, spec.time_zone))


def _check_stages(spec: StreamSpec) -> None:
    if not 0 < len(spec.stages) <= MAX_STAGES:
        raise Invalid(f"there are {len(spec.stages)} stages. Write 1 to {MAX_STAGES}.", path=("stages",))
    most = sum(stage.autoscale.max if stage.autoscale else stage.workers for stage in spec.stages)
    if most > _MAX_WORKERS:
        cause = f"there are {most:,} workers in all, with each stage at its largest"
        raise Invalid(f"{cause}. Use {_MAX_WORKERS:,} at most.", path=("stages",))
    names = [stage.name for stage in spec.stages]
    for index, stage in enumerate(spec.stages):
        if stage.name in names[:index]:
            raise Invalid("an earlier stage has this name. Rename one.", path=("stages", index, "name"))
        for label, value in stage.node_selector.items():
            if (shared := spec.node_selector.get(label, value)) != value:
                cause = f"the stream's own selector asks for {quoted(shared)}, and no node has both"
                raise Invalid(f"{cause}. Remove one of the two.", path=("stages", index, "nodeSelector", label))


def _check_parameters(parameters: dict[str, str]) -> None:
    if len(parameters) > _MAX_PARAMETERS:
        raise Invalid(f"there are {len(parameters):,} parameters. Use {_MAX_PARAMETERS} at most.", path=("parameters",))
    by_variable: dict[str, str] = {}
    for name in parameters:
        path = ("parameters", name)
        if not _PARAMETER.fullmatch(name):
            hint = 'Use 1 to 63 letters, digits, "_", "." or "-", and start with neither of the last two.'
            raise Invalid(f"{quoted(name)} is not a parameter's name. {hint}", path=path)
        variable = parameter_variable(name)
        if (other := by_variable.setdefault(variable, name)) != name:
            raise Invalid(f'"{other}" and "{name}" would both set {variable}. Rename one.', path=path)
    if sum(len(name) + len(value.encode()) for name, value in parameters.items()) > _MAX_PARAMETER_BYTES:
        cause = f"the parameters hold more than {_MAX_PARAMETER_BYTES >> 10} KiB, and travel in the environment"
        raise Invalid(f'{cause}. Put large ones in a task\'s "files".', path=("parameters",))


MANIFESTS = (Stream,)
RULES: Rules = {
    Heartbeat: check_heartbeat,
    ScalingRule: check_scaling_rule,
    Autoscale: check_autoscale,
    Stage: check_stage,
    Pace: check_pace,
    StreamSpec: check_stream,
}
