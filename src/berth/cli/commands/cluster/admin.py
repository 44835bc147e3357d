"""The commands about the cluster as a whole: status, check and token."""

from typing import Any

import click

from berth.cli import options
from berth.cli.render.output import Table, echo, print_data
from berth.client import Json, connect
from berth.model.errors import Invalid
from berth.model.names import suggestion


@click.command()
@options.output_option("json", "yaml")
def status(output: str | None) -> int:
    """Show where the API and the router are, and any disk that is nearly full. Exits 0 once Berth can take work.

    A `server` is ready with no nodes, while `up` waits for its own node.
    """
    with connect() as client:
        reply = client.status()
    if output:
        print_data(reply, output)
    else:
        verdict = f"Berth {reply['version']} is {'ready' if reply['ready'] else 'not ready'}."
        echo(f"{verdict} {reply.get('message') or ''}".rstrip())
        standbys = reply.get("standbys")
        echo(f"API:     {reply['api']}{'' if standbys is None else ' (leader)'}")
        for standby in standbys or ():
            echo(f"         {standby} (standby)")
        echo(f"Router:  {reply['router'] or '-'}")
        echo(f"Nodes:   {reply['readyNodes']} of {reply['nodes']} ready")
        for warning in reply.get("warnings", ()):
            echo(f"Warning: {warning}")
    return 0 if reply["ready"] else 1


@click.command()
@options.output_option("json", "yaml")
def check(output: str | None) -> int:
    """Compare the records with the hosts, and name unreachable nodes. Exits 0 if nothing is stuck, leaked or stale."""
    with connect() as client:
        report = client.check_report()
    problems, unchecked = report["problems"], report.get("unchecked")
    if output:
        print_data(report, output)
    elif problems:
        table = Table(["PROBLEM", "SUBJECT", "MESSAGE"])
        table.print([each["promise"], each["subject"], each["message"]] for each in problems)
    else:
        echo(f"Nothing is stuck, leaked or stale{' on the nodes that were checked' if unchecked else ''}.")
    if unchecked and not output:
        echo(f"Out of reach, and so not checked: {', '.join(unchecked)}.")
    return 1 if problems else 0


@click.group()
def token() -> None:
    """Make, list and revoke tokens for the API, and get those that routers take."""


@token.command()
@click.option(
    "--role",
    required=True,
    type=click.Choice(["admin", "editor", "viewer", "metrics", "agent"], case_sensitive=False),
    help="What its holder may do.",
)
@options.namespace_option(None, "Make it good for this namespace only.")
@click.option("--name", help="Who holds it. Events show this beside each change.")
@click.option(
    "--allow",
    multiple=True,
    metavar="POWER,...",
    help="Power over the host, without which an editor gets only plain gVisor: process, podman, mounts, oci, ports.",
)
@click.option("--ttl", metavar="DURATION", help="How long it works, or `never`.  [default: 24h for agent, else never]")
@click.option("--node", metavar="NAME", help="For agent: the name that its nodes must have. `*` stands for any text.")
@click.option(
    "--label",
    "labels",
    multiple=True,
    metavar="KEY=VALUE",
    callback=options.parsed_by(options.parse_labels),
    help="For agent: a label that its nodes get. After --node, --label or --taint they can claim no other.",
)
@click.option(
    "--taint",
    "taints",
    multiple=True,
    metavar="KEY[=VALUE]",
    callback=options.parsed_by(options.parse_taints),
    help="For agent: a taint that its nodes get, so that they receive only the work that tolerates it.",
)
def create(
    role: str, namespace: str | None, name: str | None, allow: tuple[str, ...], ttl: str | None, **limits: Any
) -> None:
    """Make a token, and print it alone. It cannot be shown again."""
    from berth.model.api.access import Power  # It brings in msgspec, which `status` should not wait for.

    powers = [word.strip().lower() for words in allow for word in words.split(",") if word.strip()]
    if unknown := [word for word in powers if word not in list(Power)]:
        raise Invalid(f'"{unknown[0]}" is nothing that can be allowed. {suggestion(unknown[0], list(Power))}')
    join = {field: value for field, value in limits.items() if value not in (None, {}, ())} or None
    with connect() as client:
        echo(client.create_token(role, namespace=namespace, name=name, allow=powers, ttl=ttl, join=join)["token"])


@token.command("get")
@options.subject_arguments
@options.namespace_option()
@click.option("--subscribe", is_flag=True, help="For a stream: one that can only subscribe, which a viewer may have.")
def get_token(word: str, name: str | None, namespace: str, subscribe: bool) -> None:
    """Print the token that routers take for a service, a stream or an actor."""
    kind, name = options.named_subject(word, name)
    with connect() as client:
        echo(client.router_token(kind, name, namespace=namespace, subscribe=subscribe))


@token.command("list")
@options.output_option("json", "yaml")
def list_tokens(output: str | None) -> None:
    """List the tokens, and the nodes' own credentials."""
    with connect() as client:
        tokens = client.tokens()
    if output:
        print_data({"items": tokens}, output)
    else:
        Table(["ID", "NAME", "ROLE", "NAMESPACE", "ALLOW", "CREATED", "EXPIRES", "BY"]).print(map(_token_row, tokens))


def _token_row(token: Json) -> list[object]:
    state = "(deleted)" if token["nodeDeleted"] else "(suspended)" if token["suspended"] else None
    name, join = " ".join(filter(None, (token["name"], state))), token["join"]
    allowed = [f"node={join['node']}", *map("=".join, join["labels"].items())] if join else token["allow"]
    expires = f"{token['expiresAt'][:16]}Z" if token["expiresAt"] else "never"
    times = token["createdAt"][:10], expires
    return [token["id"], name, token["role"], token["namespace"], ",".join(allowed), *times, token.get("createdBy")]


@token.command()
@click.argument("token_id", metavar="ID")
def revoke(token_id: str) -> None:
    """Revoke a token, and cut off its watches. The one in the server's data folder is replaced by a new one."""
    with connect() as client:
        client.revoke_token(token_id)
    echo(f"Token {token_id} is revoked.")


@token.command()
@click.argument("token_ids", metavar="[ID]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="All that are suspended. Revoke first those that should go.")
def reinstate(token_ids: tuple[str, ...], everything: bool) -> None:
    """Let tokens work again that a restore has suspended, since they may have been revoked after the backup."""
    if everything == bool(token_ids):
        raise Invalid("Give either ids from `berth token list`, or --all.")
    with connect() as client:
        chosen = token_ids or [each["id"] for each in client.tokens() if each["suspended"]]
        client.reinstate_tokens(chosen)
    echo(f"Reinstated: {', '.join(chosen)}." if chosen else "No token is suspended.")
