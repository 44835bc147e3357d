"""What `berth stream run` does with a pipeline's file: makes a Stream of it, or runs it here."""

import json
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from berth.model.errors import BerthError, Invalid
from berth.model.names import API_VERSION, check_name, suggestion
from berth.stream.events import codec
from berth.stream.events.stats import Stats
from berth.stream.loading import load
from berth.stream.local import Run
from berth.stream.pipeline import Pipeline, Stage
from berth.stream.sources import Followed, Pulled

FILE = "pipeline.py"

_OF_THE_TASK = ("resources", "env")
_LOSSES = ("dropped", "malformed", "late", "errors")


def manifest(
    path: Path, *, name: str | None, namespace: str, parameters: dict[str, str], workers: dict[str, int]
) -> dict[str, Any]:
    """`workers` overrides the sizes of stages, by their names. The stream is named after the file unless told."""
    pipeline = _checked(path, parameters)
    names = [stage.name for stage in pipeline.stages]
    for unknown in workers.keys() - names:
        raise Invalid(f'{path} has no stage "{unknown}". {suggestion(unknown, names)}')
    try:
        text = path.read_text("utf-8")
    except UnicodeError:
        raise Invalid(f"{path} is not in UTF-8. Convert it.") from None
    stages = [_stage(stage, text, workers.get(stage.name, stage.workers)) for stage in pipeline.stages]
    return {
        "apiVersion": API_VERSION,
        "kind": "Stream",
        "metadata": {"name": check_name(name or path.stem.replace("_", "-")), "namespace": namespace},
        "spec": {"stages": stages, "parameters": dict(pipeline.parameters)},
    }


def run_locally(path: Path, *, parameters: dict[str, str]) -> None:
    """Print the sink's events as JSON lines. Events that would come from outside are read from standard input."""
    pipeline = _checked(path, parameters)
    outside = Stats()
    run = Run(pipeline, None if isinstance(pipeline.source, Pulled) else _standard_input(pipeline, outside))
    for event in _reporting_errors(path, run):
        print(json.dumps(event, separators=(",", ":")), flush=True)
    for stage, counters in {"standard input": outside.counters, **run.counters}.items():
        if losses := [f"{count} {loss}" for loss in _LOSSES if (count := getattr(counters, loss))]:
            print(f"{stage}: {', '.join(losses)}", file=sys.stderr)


def _stage(stage: Stage, text: str, workers: int) -> dict[str, Any]:
    options = {re.sub("_(.)", lambda match: match[1].upper(), name): value for name, value in stage.options.items()}
    task = {
        "runtime": "process",
        "command": ["python3", "-m", "berth.stream", FILE],
        "files": {FILE: text},
        "api": {"role": "viewer"},
        **{name: options.pop(name) for name in _OF_THE_TASK if name in options},
    }
    return {"name": stage.name, "heartbeat": {}, **options, "workers": workers, "task": task}


def _checked(path: Path, parameters: dict[str, str]) -> Pipeline:
    try:
        with redirect_stdout(sys.stderr):  # Standard output is for the manifest, or the events.
            pipeline = load(path, parameters)
    except BerthError:
        raise
    except Exception as error:
        raise Invalid(_describe(path, error)) from error
    for unknown in parameters.keys() - pipeline.parameters.keys():
        declared = list(pipeline.parameters)
        mend = suggestion(unknown, declared) if declared else f'Declare it with `parameter("{unknown}", DEFAULT)`.'
        raise Invalid(f'{path} has no parameter "{unknown}". {mend}')
    if isinstance(pipeline.source, Followed) and pipeline.source.query:
        from berth.stream.mql import BadQuery, compile_query  # Only a query pays for the parser's import.

        try:
            compile_query(pipeline.source.query)
        except BadQuery as error:
            where = f"line {error.line}, column {error.column}"
            raise Invalid(f'{path}: the query of "{pipeline.source.stream}", {where}: {error.message}') from None
    return pipeline


def _standard_input(pipeline: Pipeline, stats: Stats) -> Iterator[Any]:
    # A file of its own: Python cannot shut down while a thread waits in `sys.stdin`.
    with open(sys.stdin.fileno(), "rb", closefd=False) as lines:
        events = (event for line in lines for event in codec.from_lines(line, stats))
        if isinstance(pipeline.source, Followed) and pipeline.source.query:
            from berth.stream.mql import compile_query

            query = compile_query(pipeline.source.query)
            yield from (event for event in map(query, events) if event is not None)
            stats.count("dropped", query.skipped)
        else:
            yield from events


def _reporting_errors(path: Path, run: Run) -> Iterator[Any]:
    try:
        yield from run
    except Exception as error:
        raise BerthError(f"The source failed. {_describe(path, error)}") from error


def _describe(path: Path, error: Exception) -> str:
    if isinstance(error, SyntaxError) and error.filename == str(path):
        return f"{path}:{error.lineno}: SyntaxError: {error.msg}"
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    if not lines and isinstance(error, OSError):
        return f"{path} cannot be read: {error.strerror}."
    return f"{path}{f':{lines[-1]}' if lines else ''}: {type(error).__name__}: {error}"
