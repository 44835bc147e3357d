"""The commands that run Berth itself: `up`, `server` and `agent` in the foreground, and `down` to end them."""

import os
import select
import signal
from collections.abc import Callable
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from berth.cli.commands.cluster.database_url import DATABASE_VARIABLE, conceal
from berth.cli.options import F, combined, parse_labels, parse_pairs, parse_taints, parsed_by
from berth.cli.render.output import echo
from berth.client.location import data_folder, local_address, local_public_host, local_token
from berth.model.data_folder import (
    AGENT_LOCK,
    CREDENTIAL_FILE,
    DATABASE_FILE,
    NODE_FOLDER,
    SERVER_LOCK,
    SNAPSHOT_PLACE_FILE,
)
from berth.model.errors import BerthError, Invalid, TimedOut, Unavailable
from berth.model.names import check_name
from berth.model.quantities import Amounts, amount, seconds
from berth.model.timeouts import stretched
from berth.net.addresses import API_PORT, LOOPBACK, ROUTER_PORT, WILDCARDS, check_host, split_servers
from berth.net.trust import pin_in
from berth.snapshots.location import parse_location
from berth.system import pidfds
from berth.system.files import lock_holder, replace_file
from berth.system.logs import FORMATS, LEVELS

if TYPE_CHECKING:
    from berth.cli.daemon.foreground import ServerSettings

NODE_TIMEOUT_S = stretched(15)
MIN_NODE_TIMEOUT_S = 0.5
DOWN_TIMEOUT_S = stretched(600)
MAX_TOKEN_CHARS = 1024


def _advertised(text: str) -> str:
    if (host := check_host(text)) in WILDCARDS:
        raise Invalid(f'Nobody can connect to "{host}". Name one of this machine\'s addresses.')
    return host


def _networks(texts: tuple[str, ...]) -> tuple[IPv4Network | IPv6Network, ...]:
    try:
        return tuple(ip_network(term.strip()) for text in texts for term in text.split(","))
    except ValueError as error:
        raise Invalid(f"{error}. Write an address, or a range such as 10.0.0.0/24.") from None


def _domains(texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(check_host(term.strip()).lower().removesuffix(".") for text in texts for term in text.split(","))


def _capacity(texts: tuple[str, ...]) -> Amounts:
    from berth.validation.labels import check_offered

    offered = parse_pairs(texts)
    for resource in offered:
        check_offered(resource)
    return {resource: amount(resource, text) for resource, text in offered.items()}


def _node_timeout(text: str) -> float:
    if (timeout_s := seconds(text)) < MIN_NODE_TIMEOUT_S:
        raise Invalid(f'"{text}" is too short for a heartbeat to arrive in. Use {MIN_NODE_TIMEOUT_S}s or more.')
    return timeout_s


def _database(url: str) -> Path | str:
    scheme, marked, path = url.partition("://")
    if url.startswith(("postgresql:", "postgres:")):
        return url
    if marked and scheme != "sqlite":
        mend = "Write sqlite:////path/berth.db or postgresql://USER@HOST/NAME."
        raise Invalid(f'Berth stores its state in SQLite or PostgreSQL, not in "{scheme}". {mend}')
    return Path(path.removeprefix("/") if marked else url).absolute()


def _acme_directory(url: str) -> str:
    if not url.startswith("https://"):
        raise Invalid(f'"{url}" is not the https:// address of an ACME directory.')
    return url


def _host_option(name: str, text: str) -> Callable[[F], F]:
    check = parsed_by(check_host)
    return click.option(name, default=LOOPBACK, show_default=True, metavar="HOST", callback=check, help=text)


def _file_option(name: str, text: str) -> Callable[[F], F]:
    return click.option(name, type=click.Path(exists=True, dir_okay=False, path_type=Path), help=text)


def _port_option(name: str, default: int, what: str) -> Callable[[F], F]:
    text = f"The {what}'s port; 0 picks a free one."
    return click.option(name, type=click.IntRange(0, 65535), default=default, show_default=True, metavar="N", help=text)


server_options = combined(
    _host_option("--host", "Where the API listens. Off loopback it takes only TLS."),
    _port_option("--port", API_PORT, "API"),
    _file_option("--tls-cert", "A certificate of your own, for clients other than Berth's."),
    _file_option("--tls-key", "Its private key."),
    _file_option("--tls-ca", "The certificates of its issuers, to be sent with it."),
    click.option(
        "--acme-directory",
        metavar="URL",
        callback=parsed_by(_acme_directory),
        help="The ACME server for Routes that ask for one. You agree to its terms.  [default: none]",
    ),
    _file_option("--acme-ca", "The authorities to check that server against, in place of the public ones."),
    click.option("--acme-contact", metavar="EMAIL", help="Whom that server may write to."),
    click.option(
        "--snapshots",
        metavar="FOLDER|URL",
        callback=parsed_by(parse_location),
        help="Where copies of snapshots are kept: a folder, or s3://bucket/prefix.  [default: in the data folder]",
    ),
    click.option(
        "--node-timeout",
        "lease_s",
        default=f"{NODE_TIMEOUT_S:g}s",
        show_default=True,
        metavar="DURATION",
        callback=parsed_by(_node_timeout),
        help="How long a node may be silent before its work is given up.",
    ),
)
# These are named after the fields of `AgentSettings`, which they are passed on to.
node_options = combined(
    _host_option("--router-host", "Where the router listens. Off loopback, actors need their tokens."),
    _port_option("--router-port", ROUTER_PORT, "router"),
    click.option(
        "--trusted-proxy",
        "trusted_proxies",
        multiple=True,
        metavar="CIDR,...",
        callback=parsed_by(_networks),
        help="A proxy in front of the router, whose forwarded headers are believed. Actors then need their tokens.",
    ),
    click.option(
        "--router-domain",
        "router_domains",
        multiple=True,
        metavar="DOMAIN,...",
        callback=parsed_by(_domains),
        help="A domain below which clients write NAME.NAMESPACE. Routes cannot take such hosts from their namespaces.",
    ),
    click.option(
        "--router-behind-nat",
        is_flag=True,
        help="NAT hides the router's clients, so count all who are off loopback as being on the internet.",
    ),
    _port_option("--peer-port", 0, "peer listener"),
    click.option(
        "--capacity",
        multiple=True,
        metavar="cpu=8,memory=16Gi",
        callback=parsed_by(_capacity),
        help="What the node offers, in place of what the host has.",
    ),
    click.option(
        "--snapshot-cache",
        "snapshot_cache_bytes",
        default="10Gi",
        show_default=True,
        metavar="SIZE",
        callback=parsed_by(lambda text: amount("memory", text)),
        help="How much the node keeps for speed: whole images, and chunks that the server has.",
    ),
    _file_option("--cpu-topology", "The node's cores as `lscpu -p` prints them, in place of what sysfs says."),
    click.option(
        "--label",
        "labels",
        multiple=True,
        metavar="KEY=VALUE",
        callback=parsed_by(parse_labels),
        help="A label for the node.",
    ),
    click.option(
        "--taint",
        "taints",
        multiple=True,
        metavar="KEY[=VALUE]",
        callback=parsed_by(parse_taints),
        help="Keep off the node all work that does not tolerate this.",
    ),
)
log_options = combined(
    click.option(
        "--log-format",
        type=click.Choice(FORMATS, case_sensitive=False),
        default="text",
        envvar="BERTH_LOG_FORMAT",
        help="json is one object a line.  [default: BERTH_LOG_FORMAT, or text]",
    ),
    click.option(
        "--log-level",
        type=click.Choice(LEVELS, case_sensitive=False),
        default="info",
        envvar="BERTH_LOG_LEVEL",
        help="debug tells every step of every attempt.  [default: BERTH_LOG_LEVEL, or info]",
    ),
)
advertise_option = click.option(
    "--advertise",
    metavar="HOST",
    callback=parsed_by(_advertised),
    help="The address at which other machines reach this one.  [default: found from its routes]",
)


def _take_server_settings(options: dict[str, Any], **more: Any) -> "ServerSettings":
    """Takes the values of `server_options` out of `options`."""
    from berth.cli.daemon.foreground import AcmeSettings, ServerSettings, UserCertificate

    certificate, key, issuers = (options.pop(name) for name in ("tls_cert", "tls_key", "tls_ca"))
    if (certificate or key or issuers) and not (certificate and key):
        raise Invalid("A certificate of your own takes both --tls-cert and --tls-key.")
    directory, authorities, contact = (options.pop(f"acme_{name}") for name in ("directory", "ca", "contact"))
    if (authorities or contact) and not directory:
        raise Invalid("--acme-ca and --acme-contact take --acme-directory.")
    _save_snapshot_location(_created_data_folder(), options["snapshots"])
    return ServerSettings(
        folder=data_folder(),
        certificate=UserCertificate(certificate, key, issuers) if certificate else None,
        acme=AcmeSettings(directory, authorities, contact) if directory else None,
        **{name: options.pop(name) for name in ("host", "port", "lease_s", "snapshots")},
        **more,
    )


def _save_snapshot_location(folder: Path, place: Path | str | None) -> None:
    """For `down`, which may have to start the server again, and must not take the node's folder for the server's."""
    if lock_holder(folder / SERVER_LOCK) is not None:
        return
    with suppress(OSError):  # A full disk must not keep the server from starting.
        if place is None:
            (folder / SNAPSHOT_PLACE_FILE).unlink(missing_ok=True)
        else:
            replace_file(folder / SNAPSHOT_PLACE_FILE, os.fsencode(place))


def _saved_snapshot_location(folder: Path) -> Path | str | None:
    with suppress(FileNotFoundError):
        return parse_location(os.fsdecode((folder / SNAPSHOT_PLACE_FILE).read_bytes()))
    return None


@click.command()
@click.option("--node-name", callback=parsed_by(check_name), help="This machine's node.  [default: the host's name]")
@server_options
@node_options
@advertise_option
@log_options
def up(node_name: str | None, advertise: str | None, log_format: str, log_level: str, **options: Any) -> None:
    """Run a server and a node on this machine. Ctrl-C suspends actors, stops tasks and keeps state."""
    from berth.cli.daemon.foreground import AgentSettings, run, usual_name

    name = node_name or usual_name(data_folder())
    server = _take_server_settings(options, own_node=name.lower(), advertise=advertise or "")
    node = AgentSettings(folder=server.folder, name=name, advertise=server.public_host, **options)
    run(server, node, log_format=log_format, log_level=log_level)


@click.command()
@server_options
@advertise_option
@click.option(
    "--database",
    metavar="URL",
    envvar=DATABASE_VARIABLE,
    callback=parsed_by(_database),
    help="A SQLite file, or postgresql://USER@HOST/NAME for several servers.  "
    "[default: BERTH_DATABASE, or SQLite in the data folder]",
)
@click.option("--new-passphrase", is_flag=True, help="On PostgreSQL: BERTH_KEY_PASSPHRASE replaces the earlier one.")
@click.option("--new-snapshots", is_flag=True, help="On PostgreSQL: --snapshots replaces the cluster's earlier store.")
@log_options
def server(advertise: str | None, database: Path | str | None, log_format: str, log_level: str, **options: Any) -> None:
    """Run the server alone."""
    conceal(database)
    from berth.cli.daemon.foreground import run

    changes = {name: options.pop(name) for name in ("new_passphrase", "new_snapshots")}
    settings = _take_server_settings(options, advertise=advertise or "", database=database, **changes)
    run(settings, None, log_format=log_format, log_level=log_level)


@click.command()
@click.option("--name", callback=parsed_by(check_name), help="This machine's node.  [default: the host's name]")
@click.option("--server", "address", metavar="HOST:PORT", envvar="BERTH_SERVER", help="[default: BERTH_SERVER]")
@click.option("--token-file", type=click.File(errors="replace"), help="The join token.  [default: BERTH_TOKEN]")
@node_options
@advertise_option
@click.option(
    "--health-port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="Answer /livez and /readyz on this port of the router's host; 0 picks a free one.  [default: on none]",
)
@log_options
def agent(
    name: str | None,
    address: str | None,
    token_file: TextIO | None,
    advertise: str | None,
    log_format: str,
    log_level: str,
    **options: Any,
) -> None:
    """Run a node. The first start takes the server's address and a join token; later ones need neither."""
    from berth.cli.daemon.foreground import AgentSettings, run, usual_name

    folder, servers = _created_data_folder(), split_servers(address or "")
    # Out of the environment, so that no program that the agent runs inherits it.
    token = os.environ.pop("BERTH_TOKEN", "")
    token = (token_file.read(MAX_TOKEN_CHARS) if token_file else token).strip()
    if not (token.isascii() and token.isprintable()):
        raise Invalid("The join token has characters that no token has. Copy it again.")
    if (local := _own_server(folder)) and servers in ([], [local]):
        servers, token = [local], token or local_token(folder).strip()
        advertise = advertise or local_public_host(folder)
    settings = AgentSettings(folder=folder, name=name or usual_name(folder), advertise=advertise or "", **options)
    run(None, settings, servers=servers, token=token, log_format=log_format, log_level=log_level)


def _own_server(folder: Path) -> str | None:
    """The address of the server in this same data folder, unless the node here has joined another."""
    from berth.agent.link.credentials import read_credential

    with suppress(Unavailable):
        address, held = local_address(folder), read_credential(folder / NODE_FOLDER)
        if held is None or pin_in(held.token) == pin_in(local_token(folder).strip()):
            return address
    return None


@click.command()
def down() -> None:
    """Suspend this machine's actors, stop its tasks and end Berth. State is kept."""
    from berth.agent.app import has_tasks

    folder = data_folder()
    ended = [_interrupt(folder / lock) for lock in (AGENT_LOCK, SERVER_LOCK)]
    has_server, has_joined = (folder / DATABASE_FILE).exists(), (folder / NODE_FOLDER / CREDENTIAL_FILE).exists()
    if not ended[0] and (has_server or has_joined) and has_tasks(folder):
        # Berth was killed and its tasks ran on. Only a running Berth can save them.
        from berth.cli.daemon.foreground import AgentSettings, ServerSettings, run, usual_name

        agent = AgentSettings(folder=folder, name=usual_name(folder), router_port=0)
        snapshots = _saved_snapshot_location(folder)
        server = ServerSettings(folder=folder, port=0, lease_s=NODE_TIMEOUT_S, snapshots=snapshots)
        run(server if has_server else None, agent, leave_at_once=True)
        ended[0] = True
    if has_tasks(folder):
        raise BerthError("Some tasks are still alive. Start Berth again, and see `berth events` for why.")
    echo("Berth is down." if any(ended) else f"Berth is not running in {folder}.")


def _interrupt(lock: Path) -> bool:
    """Send SIGINT to the process that holds a lock and wait for it to end. False if there is none."""
    if (pid := lock_holder(lock)) is None:
        return False
    try:
        process = pidfds.open_pidfd(pid)
    except ProcessLookupError:
        return True
    try:
        if lock_holder(lock) == pid:
            pidfds.send_signal(process, signal.SIGINT)
            if not select.select([process], [], [], DOWN_TIMEOUT_S)[0]:
                raise TimedOut(f"Berth (process {pid}) is still stopping after {DOWN_TIMEOUT_S:g} s.")
    finally:
        os.close(process)
    return True


def _created_data_folder() -> Path:
    (folder := data_folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
