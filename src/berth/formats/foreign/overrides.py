"""Applies `--image` and `--command` to Berth's own documents, so that they also fill the gaps in a conversion."""

from collections.abc import Iterator
from typing import Any

from berth.formats.files import Document
from berth.formats.foreign.context import COMMAND_MARK, ReadContext
from berth.formats.foreign.cursor import Cursor
from berth.model.errors import FieldPath
from berth.validation.wording import quoted

_TOWARDS_TASKS = ("spec", "job", "groups", "stages", "task", "init", "companions")


def apply_overrides(sources: list[Document], context: ReadContext) -> None:
    """Change the documents in place, and then warn of each option that the whole command had no use for."""
    seen: set[int] = set()  # A YAML alias puts one task in several places.
    for source in sources:
        root = Cursor.of(source)
        for path, holder in _tasks(source.value, ()):
            if id(holder) not in seen:
                seen.add(id(holder))
                _override_task(root, path, holder, context)
        if root.incomplete:
            context.warnings += root.warnings(of_unconsumed=False)
    for old in (old for old in context.images if old not in context.used_images):
        context.warnings.append(f"warning: --image: no task has the image {quoted(old)}.")
    for command in (command for command in context.commands if command not in context.used_commands):
        context.warnings.append(f"warning: --command: no stage of a Mantis job takes {quoted(command)}.")


def _tasks(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, dict[str, Any]]]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _tasks(item, (*path, index))
    elif isinstance(value, dict):
        if "task" in path:
            yield path, value
        for key in _TOWARDS_TASKS:
            if key in value:
                yield from _tasks(value[key], (*path, key))


def _override_task(root: Cursor, path: FieldPath, task: dict[str, Any], context: ReadContext) -> None:
    if isinstance(task.get("image"), str):
        task["image"] = context.image(root.at((*path, "image")))
    if task.get("command") == [COMMAND_MARK]:
        stream, stage = root["metadata"]["name"].text(""), root.at(path[:-1])["name"].text("")
        if command := context.command(stream, stage):
            task["command"] = command
        else:
            message = 'this only marks the place for a command. Write one, or add --command "PROGRAM ARGUMENT...".'
            context.incomplete(root.at((*path, "command")), message)
