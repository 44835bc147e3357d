"""The commands that look at one object, or at what has happened: describe, why, logs, wait and events."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any

import click

from berth.cli import options
from berth.cli.render.columns import condition, reference
from berth.cli.render.output import Table, as_yaml, echo, echo_lines, note, print_data, print_log
from berth.client import ALL_NAMESPACES, Client, Json, connect
from berth.client.location import own_namespace
from berth.kinds.stream.columns import STAGE
from berth.kinds.table_cells import age, size
from berth.model.errors import Invalid, NotFound, Unavailable
from berth.model.names import Key, Kind, suggestion
from berth.model.quantities import seconds

_SHOWN_ELSEWHERE = ("state", "reason", "message", "observedAt", "instances", "stages")


@click.command()
@options.subject_arguments
@options.namespace_option()
@options.output_option("json", "yaml")
def describe(word: str, name: str | None, namespace: str, output: str | None) -> None:
    """Show an object with its attempts, past and present, and its events."""
    kind, name = options.named_subject(word, name)
    with connect() as client:
        description = client.describe(kind, name, namespace=namespace)
    if output:
        print_data(description, output)
        return
    item = description["object"]
    status = item["status"]
    seen = f" (seen {age(status['observedAt'])} ago)" if status.get("observedAt") else ""
    echo_lines(f"{reference(kind, item['metadata']['name'])} is {condition(status)}{seen}")
    _print_fields("Metadata", item["metadata"])
    _print_fields("Spec", item["spec"])
    _print_fields("Status", {key: value for key, value in status.items() if key not in _SHOWN_ELSEWHERE})
    pinned = " exclusiveCpus" if any(each.get("exclusiveCpus") for each in status["instances"]) else ""
    _print_stages(status.get("stages", []))
    which = f"{'stage ' if 'stages' in status else ''}index attempt generation node"
    _print_rows("Instances", status["instances"], f"{which} state{pinned}", {"AGE": "since"})
    past = f"{which} reason exitCode message"
    _print_rows("History", description["history"], past, {"BEGAN": "beganAt", "ENDED": "endedAt"})
    _print_rows("Events", description["events"], "reason by message", {"AGE": "time"})


def _print_stages(stages: list[Json]) -> None:
    if stages:
        echo("Stages:")
        Table(list(STAGE), indent="  ").print([cell(stage) for cell in STAGE.values()] for stage in stages)
    for stage in stages:
        if stage.get("lastError"):
            echo_lines(f"Last error in {stage['name']}:\n{stage['lastError']}")


def _print_fields(title: str, fields: Json | None) -> None:
    if shown := _without_blanks(fields or {}):
        echo(f"{title}:")
        for line in as_yaml(shown).splitlines():
            echo(f"  {line}")


def _without_blanks(fields: Json) -> Json:
    kept = {key: value for key, value in fields.items() if value not in (None, [], {})}
    return {key: _without_blanks(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _print_rows(title: str, items: list[Json], fields: str, ages: dict[str, str]) -> None:
    if items:
        echo(f"{title}:")
        table = Table([*ages, *re.sub("(?=[A-Z])", "-", fields).upper().split()], indent="  ")
        table.print([*(age(item[key]) for key in ages.values()), *map(item.get, fields.split())] for item in items)


@click.command()
@options.subject_arguments
@options.namespace_option()
@options.output_option("json", "yaml")
def why(word: str, name: str | None, namespace: str, output: str | None) -> None:
    """Explain an object's state, and what you can do about it.

    A workload's own volume, such as `volume actor/cart/data`, is explained with its workload.
    """
    kind, name = options.named_subject(word, name)
    with connect() as client:
        own: list[str] = []
        if kind is Kind.VOLUME and "/" in name:
            word, name, *part = name.split("/")
            kind = Kind.parse(word)
            own = _own_volumes(client, Key.of(kind, name, namespace), part)
        explanation = client.why(kind, name, namespace=namespace)
    explanation["lines"] = [*own, *explanation["lines"]]
    if output:
        print_data(explanation, output)
        return
    echo_lines(f"{Key.of(kind, name, namespace)} is {condition(explanation)}.")
    for line in "\n".join(explanation["lines"]).splitlines():
        echo(f"  {line}")
    if explanation["advice"]:
        echo(explanation["advice"])


def _own_volumes(client: Client, owner: Key, part: list[str]) -> list[str]:
    """A sentence for each of a workload's volumes that `[INDEX][/KEY]` may mean."""
    volumes = client.get(owner.kind, owner.name, namespace=owner.namespace)["status"].get("volumes", [])
    wanted = {each.lower() for each in part if each}
    if found := [each for each in volumes if wanted <= {"0", *each["name"].split("/")[2:]}]:
        return list(map(_volume_line, found))
    hint = f"Use one of: {', '.join(each['name'] for each in volumes)}." if volumes else "It has none yet."
    raise NotFound(f"{owner} has no such volume. {hint}")


def _volume_line(volume: Json) -> str:
    place = f'is on node "{volume["node"]}"' if volume["node"] else "is on no node"
    copy = f"{age(volume['unsavedSince'])} behind" if volume["unsavedSince"] else "current"
    used = f", with {size(volume['usedBytes'])} in use" if volume["copiedAt"] and volume["sizeBytes"] else ""
    return f'Volume "{volume["name"]}" {place}. Its copy is {copy}{used}.'


def _read_since(ctx: click.Context, param: click.Parameter, value: str | None) -> float | None:
    """Seconds ago. A time without a zone is local."""
    if value is None:
        return None
    with suppress(Invalid):
        return seconds(value)
    with suppress(ValueError, OverflowError, OSError):
        return max(time.time() - datetime.fromisoformat(value.upper()).timestamp(), 0)
    raise Invalid(f'--since: "{value[:80]}" is not a duration or a time. Write 10m, or 2025-01-31T09:00:00Z.')


@click.command()
@options.subject_arguments
@options.namespace_option()
@click.option("-f", "--follow", is_flag=True, help="Go on printing as the task writes.")
@click.option("--tail", type=click.IntRange(min=-1), metavar="N", help="Start with the last N lines.")
@click.option(
    "--since", "since_s", metavar="WHEN", callback=_read_since, help="Start at a duration ago, or at an RFC 3339 time."
)
@click.option("--index", type=click.IntRange(min=0), metavar="N", help="Only this task, replica or worker.")
@click.option("--stage", metavar="STAGE", help="Only this stage of a stream.")
@click.option("-p", "--previous", is_flag=True, help="The attempt before the latest.")
def logs(word: str, name: str | None, tail: int | None, **query: Any) -> None:
    """Print what a task wrote to stdout and stderr: as text on a terminal, and elsewhere byte for byte.

    `--since` never loses a newer line, but may add older ones: a second's worth, 2% of the time asked for in a long
    log, or all since the agent stopped if it was down. `--previous` exits 1 if there is no earlier attempt.
    """
    kind, name = options.named_subject(word, name)
    if query["stage"] is not None and kind is not Kind.STREAM:
        raise Invalid("Only a Stream has stages. Leave out --stage.")
    tail = None if tail == -1 else tail  # kubectl's way to ask for everything.
    with connect() as client:
        print_log(client.logs(kind, name, tail=tail, **query))


def _goals() -> list[str]:
    from berth.model.api.status import State  # Loads msgspec, which the other commands here do without.

    return [*(state.value for state in State), "settled", "deleted"]


def _read_goal(ctx: click.Context, param: click.Parameter, value: str | None) -> str:
    # kubectl's spellings are `condition=Ready` and `delete`.
    word = (value or "").lower().removeprefix("condition=")
    goals = {goal.lower(): goal for goal in _goals()} | {"delete": "deleted"}
    if goal := goals.get(word):
        return goal
    raise Invalid(f'--for: "{value}" is not a state. {suggestion(word, _goals())}')


@click.command()
@options.subject_arguments
@options.namespace_option()
@click.option(
    "--for",
    "goal",
    required=True,
    metavar="STATE",
    callback=_read_goal,
    shell_complete=lambda ctx, param, prefix: [g for g in _goals() if g.lower().startswith(prefix.lower())],
    help="A state such as Running or Succeeded, or `deleted`.",
)
@options.timeout_option
def wait(word: str, name: str | None, namespace: str, goal: str, timeout_s: float) -> None:
    """Wait until an object is in a state. Fails at once if it can no longer get there."""
    kind, name = options.named_subject(word, name)
    with connect() as client:
        client.wait(kind, name, goal, namespace=namespace, timeout_s=timeout_s)
    echo(f"{reference(kind, name)} is {goal}")


@click.command()
@click.argument("word", metavar="[KIND]", required=False, shell_complete=options.complete_kinds)
@click.argument("name", required=False, shell_complete=options.complete_names())
@options.namespace_option(None, "Only this namespace.  [default: the token's own; else all, or `default` with a NAME]")
@options.all_namespaces_option
@click.option("-w", "--watch", is_flag=True, help="Go on to print each new event.")
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="The latest N.  [default: 1000]")
@options.output_option("json")
def events(
    word: str | None,
    name: str | None,
    namespace: str | None,
    all_namespaces: bool,
    watch: bool,
    limit: int | None,
    output: str | None,
) -> None:
    """Print what has happened, oldest first: to everything, to a kind, or to one object.

    It covers all that the token may see, unless a namespace or a name is given. `BY` is the token that asked for a
    change.
    """
    kind, name = options.subject(word, name) if word else (None, None)
    where = ALL_NAMESPACES if all_namespaces or not (namespace or name or own_namespace()) else namespace
    with connect() as client:
        found = client.events(namespace=where, kind=kind, name=name, limit=limit, watch=watch)
        if output:
            for event in found:
                print_data(event, "line")
        else:
            _print_events(([event] for event in found) if watch else [list(found)])
    if watch:
        raise Unavailable("The server ended the watch. See `berth status`, and watch again.")


def _print_events(batches: Iterable[list[Json]]) -> None:
    table = Table(["TIME", "NAMESPACE", "OBJECT", "REASON", "BY", "MESSAGE"])
    for batch in batches:
        table.print(map(_event_row, batch))
    if table.empty:
        note("No events found.")


def _event_row(event: Json) -> list[object]:
    when = f"{datetime.fromisoformat(event['time']).astimezone():%b %d %H:%M:%S}"
    subject = reference(event["kind"], event["name"])
    return [when, event["namespace"], subject, event["reason"], event.get("by"), event["message"]]
