"""`berth mcp`: sandboxes as tools for a model."""

from importlib.util import find_spec

import click

from berth.cli import options
from berth.model.errors import BerthError


@click.command()
@options.namespace_option()
@options.template_option("What its sandboxes are made from, and so what they may call and use.")
@click.option("--delete-after-idle", metavar="DURATION", help="Delete each sandbox once it has slept this long.")
def mcp(namespace: str, template: str, delete_after_idle: str | None) -> None:
    """Serve sandboxes as MCP tools on standard input and output. The tools reach every actor in the namespace."""
    if find_spec("mcp") is None:
        raise BerthError("The `mcp` package is not installed. Run `pip install 'berth-orchestrator[mcp]'`.")
    from berth.mcp.tools import Tools

    Tools(namespace, template, delete_after_idle).server().run()
