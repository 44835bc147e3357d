"""A template's rollout on the command line: say what its actors will lose, then move them."""

import sys

import click

from berth.cli import options
from berth.cli.interactive.wait import Waiter
from berth.cli.render.columns import reference
from berth.cli.render.output import echo
from berth.client import Json, connect
from berth.model.errors import Conflict, Invalid
from berth.model.names import Key, Kind

rollout_options = options.combined(
    click.option("--wipe", is_flag=True, help="For a template: also move actors that have no volume, and so lose all."),
    click.option("--dry-run", is_flag=True, help="For a template: only say what its actors would lose."),
    click.option("-y", "--yes", is_flag=True, help="For a template: do not ask, even on a terminal."),
)


def refuse_options(key: Key, *, wipe: bool, dry_run: bool) -> None:
    if key.kind is not Kind.ACTOR_TEMPLATE and (wipe or dry_run):
        raise Invalid(f"Only a template's rollout takes {'--wipe' if wipe else '--dry-run'}. Leave it out.")


def roll_out(key: Key, *, undo: bool, wipe: bool, dry_run: bool, yes: bool, no_wait: bool, timeout_s: float) -> int:
    subject = reference(key.kind, key.name)
    with connect() as client:
        plan = client.roll_out(key.name, namespace=key.namespace, undo=undo, wipe=wipe, dry_run=True)
        for line in [_describe(move, plan["revision"]) for move in plan["moves"]]:
            echo(line)
        if not plan["moves"]:
            echo(f"No actor has to move to revision {plan['revision']}.")
        if dry_run:
            return 0
        moving = [move for move in plan["moves"] if not move["skipped"]]
        if plan["moves"] and not (moving or undo):
            raise Conflict(f"Nothing was changed, since every actor of {subject} would be wiped. To do so, add --wipe.")
        if moving and not yes and sys.stdin.isatty():
            click.confirm("Go on?", abort=True)
        client.roll_out(key.name, namespace=key.namespace, undo=undo, wipe=wipe)
        echo(f"{subject} {'rolled back to' if undo else 'rolls out'} revision {plan['revision']}")
        if moving:
            echo("Its sleeping actors move when they next wake.")
        return Waiter(client, [] if no_wait else [key]).wait(timeout_s)


def _describe(move: Json, target: int) -> str:
    whose = f"The actors of revision {move['revision']} ({move['actors']:,})"
    action = f"move to revision {target}"
    if move["revision"] == target:
        whose, action = f"The actors whose own `env` or `resources` have changed ({move['actors']:,})", "start afresh"
    leaves = ", ".join(move["leaves"])
    if move["skipped"]:
        cause = f"revision {target} lacks their volume at {leaves}" if leaves else "they have no volume"
        return f"{whose} stay, as {cause}. With --wipe they would move, and lose {move['loses']}."
    keeps = f"keep {', '.join(move['keeps'])}" if move["keeps"] else "keep nothing"
    unmounted = f" {leaves} will no longer be mounted." if leaves else ""
    return f"{whose} {action}. They {keeps}, and lose {move['loses']}.{unmounted}"
