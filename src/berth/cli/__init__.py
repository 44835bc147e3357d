"""The `berth` command: loads one subcommand's module alone, and turns every failure into a message."""

import io
import os
import sys
from importlib import import_module
from typing import NoReturn

import click

from berth.cli.render.output import print_error
from berth.model.errors import BerthError
from berth.model.names import suggestion
from berth.model.version import VERSION

# Each command is the attribute of its name in `berth.cli.<module>`. Help lists them in this order.
_MODULES = {
    "demo": "demo",
    "setup": "commands.cluster.host",
    "doctor": "commands.cluster.host",
    "up": "commands.cluster.daemons",
    "down": "commands.cluster.daemons",
    "server": "commands.cluster.daemons",
    "agent": "commands.cluster.daemons",
    "status": "commands.cluster.admin",
    "ui": "commands.cluster.ui",
    "apply": "commands.objects.apply",
    "run": "commands.workloads.run",
    "build": "commands.objects.build",
    "convert": "commands.objects.apply",
    "plan": "commands.objects.plan",
    "delete": "commands.objects.delete",
    "scale": "commands.workloads.services",
    "rollout": "commands.workloads.services",
    "get": "commands.objects.get",
    "describe": "commands.objects.inspect",
    "why": "commands.objects.inspect",
    "logs": "commands.objects.inspect",
    "tail": "commands.workloads.tail",
    "wait": "commands.objects.inspect",
    "events": "commands.objects.inspect",
    "usage": "commands.cluster.usage",
    "actor": "commands.actors.lifecycle",
    "e2b": "commands.actors.e2b",
    "mcp": "commands.actors.mcp",
    "job": "commands.workloads.batch",
    "stream": "commands.workloads.streams",
    "queue": "commands.workloads.batch",
    "volume": "commands.volumes",
    "node": "commands.cluster.nodes",
    "kubernetes": "commands.cluster.kubernetes",
    "token": "commands.cluster.admin",
    "check": "commands.cluster.admin",
    "backup": "commands.cluster.backups",
    "restore": "commands.cluster.backups",
    "completion": "commands.cluster.host",
}
_EXIT_INTERRUPTED = 130


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _MODULES:
            command: click.Command = getattr(import_module(f"berth.cli.{_MODULES[cmd_name]}"), cmd_name)
            return command
        if not ctx.resilient_parsing:
            ctx.fail(f'"{cmd_name}" is not a command. {suggestion(cmd_name, list(_MODULES))}')
        return None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option("-n", "--namespace", hidden=True)
@click.version_option(VERSION, message="berth %(version)s")
def berth(namespace: str | None) -> None:
    """Run services, jobs, streams, and actors that sleep and wake. Start with `berth demo`."""


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Run one command, and give its exit code. click itself ends the process quietly on a closed pipe."""
    try:
        return int(berth.main(arguments, prog_name="berth", standalone_mode=False) or 0)
    except (click.Abort, KeyboardInterrupt):
        return _EXIT_INTERRUPTED
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        print_error(error.format_message() + (f" See `{context.command_path} --help`." if context else ""))
        return error.exit_code
    except Exception as error:
        if os.environ.get("BERTH_DEBUG") == "1":
            raise
        return _report(error)


def _report(error: Exception) -> int:
    if isinstance(error, BerthError):
        print_error(error.message)
        return error.exit_code
    what = str(error) if isinstance(error, OSError) else f"Berth has a bug: {error!r}"
    print_error(f"{what}. BERTH_DEBUG=1 shows where it happened.")
    return 1
