"""`berth actor exec`, `attach`, `ps` and `kill`: commands in an actor."""

import os
import shlex
from typing import TYPE_CHECKING, Any

import click

from berth.cli import options
from berth.cli.commands.actors import pass_actor
from berth.cli.interactive import terminal
from berth.cli.render.output import Table, echo, note, print_data
from berth.model.errors import Invalid, NotFound
from berth.model.quantities import seconds

if TYPE_CHECKING:
    from berth import Actor, Command, CommandInfo


@click.command("exec")
@pass_actor
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("-i", "--stdin", is_flag=True, help="Pass it this standard input. With -d, keep one open for `attach`.")
@click.option("-t", "--tty", is_flag=True, help="Give it a terminal.")
@click.option("-d", "--detach", is_flag=True, help="Leave it in the background, and print its id.")
@click.option("--keep-awake", is_flag=True, help="With -d: the actor does not go idle until the command exits.")
@click.option(
    "-e", "--env", multiple=True, metavar="K=V", callback=options.read_pairs, help="A variable. May be repeated."
)
@click.option("-w", "--workdir", "cwd", metavar="FOLDER", help="Where it runs.")
@click.option("-u", "--user", metavar="NAME[:GROUP]", help="Whom it runs as.  [default: the task's user]")
@click.option("--timeout", metavar="DURATION", help="Then kill it, with all that it has started.  [default: none]")
def execute(box: "Actor", words: tuple[str, ...], tty: bool, detach: bool, keep_awake: bool, **launch: Any) -> int:
    """Run a command in an actor, and exit with its code. Ctrl-C interrupts it, and a second one kills it."""
    if keep_awake and not detach:
        raise Invalid("--keep-awake goes with -d. A command in the foreground keeps its actor awake anyway.")
    timeout = launch.pop("timeout")
    launch |= {"timeout_s": None if timeout is None else seconds(timeout), "tty": terminal.size() if tty else None}
    if tty:
        launch["env"] = {"TERM": os.environ.get("TERM", "xterm"), **launch["env"]}
    if detach:
        echo(box.start(words, keep_awake=keep_awake, **launch).id)
        return 0
    with terminal.ended_by_signals(), box.stream(words, **launch) as command:
        terminal.attach(command, stdin=launch["stdin"], tty=tty, owned=True)
    return _ending(command)


@click.command()
@pass_actor
@click.argument("command_id", metavar="ID")
@click.option("-i", "--stdin", is_flag=True, help="Pass it this standard input, if it was started with -i.")
def attach(box: "Actor", command_id: str, stdin: bool) -> int:
    """Show a command's kept output, follow it, and exit with its code.

    Ctrl-C leaves it running. In its terminal, with -i, Ctrl-] does that.
    """
    command = box.attach(command_id)
    if (found := next((each for each in box.commands() if each.id == command_id), None)) is None:
        raise NotFound(f'Actor "{box.name}" has no command "{command_id}". See `berth actor ps {box.name} --all`.')
    with terminal.ended_by_signals():
        terminal.attach(command, stdin=stdin, tty=found.tty, owned=False)
    return _ending(command)


@click.command()
@pass_actor
@click.option("-a", "--all", "ended_too", is_flag=True, help="Also those that have lately ended.")
@options.output_option("json", "yaml")
def ps(box: "Actor", ended_too: bool, output: str | None) -> None:
    """List the commands that run in an actor."""
    found = [c for c in box.commands() if c.running or ended_too]
    if output:
        print_data({"items": [_as_data(each) for each in found]}, output)
    elif found:
        rows = ((each.id, each.pid, _state(each), shlex.join(each.command)[:120]) for each in found)
        Table(["ID", "PID", "STATE", "COMMAND"]).print(rows)
    else:
        note(f'No command is running in actor "{box.name}".')


@click.command()
@pass_actor
@click.argument("command_id", metavar="ID")
@click.option("-s", "--signal", default="TERM", show_default=True, metavar="NAME", help="Such as INT or KILL.")
def kill(box: "Actor", command_id: str, signal: str) -> None:
    """Send a signal to a command in an actor, and to its process group."""
    box.attach(command_id).kill(signal)


COMMANDS = (execute, attach, ps, kill)


def _ending(command: "Command") -> int:
    if command.lost_bytes:
        note(f"{command.lost_bytes:,} bytes of output were written while nobody was attached, and were not kept.")
    if command.timed_out:
        note("The command ran out of time, and was killed.")
    if command.out_of_memory:
        note(
            "The command was killed: its sandbox passed its memory limit, or what it reserves on a node that had no "
            "more to spare. Raise limits.memory and resources.memory, or use less."
        )
    return command.exit_code or 0


def _state(command: "CommandInfo") -> str:
    if command.out_of_memory:
        return "OutOfMemory"
    return "Running" if command.running else "TimedOut" if command.timed_out else f"Exited({command.exit_code})"


def _as_data(command: "CommandInfo") -> dict[str, object]:
    camel = {"exit_code": "exitCode", "timed_out": "timedOut", "out_of_memory": "outOfMemory"}
    return {camel.get(field, field): value for field, value in vars(command).items()}
