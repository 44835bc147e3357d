"""Runs a pipeline's file, which asks for its parameters as it goes, and finds the pipeline in it."""

import sys
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from berth.model.errors import Invalid
from berth.stream.pipeline import Pipeline

Value = TypeVar("Value", str, bool, int, float)

_MODULE = "berth_pipeline"
_TRUTHS = {"true": True, "false": False}
_WANTED = {bool: "true or false", int: "a whole number", float: "a number"}


@dataclass
class _Parameters:
    given: Mapping[str, str]
    declared: dict[str, str] = field(default_factory=dict)


_loading: ContextVar[_Parameters] = ContextVar("parameters")


def parameter(name: str, default: Value) -> Value:
    """Declare a parameter, at the top of a pipeline's file. Its value has the type of its default."""
    parameters = _loading.get(_Parameters({}))
    text = parameters.given.get(name, str(default).lower() if isinstance(default, bool) else str(default))
    parameters.declared[name] = text
    try:
        return _TRUTHS[text.lower()] if isinstance(default, bool) else type(default)(text)
    except (KeyError, ValueError):
        raise Invalid(f'The parameter "{name}" must be {_WANTED[type(default)]}, not "{text:.80}".') from None


def load(path: Path | str, parameters: Mapping[str, str] | None = None) -> Pipeline:
    """The file's only pipeline, or else the one named `pipeline`."""
    module = ModuleType(_MODULE)
    module.__file__ = str(path)
    sys.modules[_MODULE] = module  # Dataclasses look their module up.
    token = _loading.set(asked := _Parameters(parameters or {}))
    try:
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
    finally:
        _loading.reset(token)
    found = {name: value for name, value in vars(module).items() if isinstance(value, Pipeline)}
    if not found:
        raise Invalid(f"{path} has no pipeline. Write `pipeline = source(...).map(...).sink()`.")
    if len(found) > 1 and "pipeline" not in found:
        raise Invalid(f"{path} has several pipelines: {', '.join(found)}. Name the one to run `pipeline`.")
    return replace(found.get("pipeline") or next(iter(found.values())), parameters=asked.declared)
