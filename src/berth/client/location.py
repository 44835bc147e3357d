"""How a server is found: by what is given, by the environment, in this machine's data folder, or from in an actor."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from berth.model.data_folder import SERVER_FILE, TOKEN_FILE
from berth.model.errors import BerthError, Invalid, Unauthorized, Unavailable
from berth.model.names import DEFAULT_NAMESPACE
from berth.net.addresses import ServerAddress, split_servers
from berth.net.trust import namespace_in

ACTOR_FOLDER = Path("/run/berth")
"""In an actor that is granted `api`, it has the files `server` and `token`, which are written anew at each wake."""


class Location(NamedTuple):
    addresses: tuple[ServerAddress, ...]
    token: str

    @classmethod
    def parse(cls, servers: Sequence[str], token: str) -> Self:
        if not ((token := token.strip()).isascii() and token.isprintable()):
            raise Invalid("The token has characters that no token has. Copy it again into BERTH_TOKEN.")
        return cls(tuple(map(ServerAddress.parse, servers)), token)


Locate = Callable[[], Location]


def fixed(servers: Sequence[str], token: str) -> Locate:
    location = Location.parse(servers, token)
    return lambda: location


def locator(server: str | None, token: str | None) -> Locate:
    """The choice is made now. The files that it falls on are read at each call."""
    servers = split_servers(server or os.environ.get("BERTH_SERVER", ""))
    token = token or os.environ.get("BERTH_TOKEN")
    folder = data_folder()
    if servers:
        return fixed(servers, token or _admin_token(servers, folder))
    if os.access(ACTOR_FOLDER / "server", os.F_OK) and not os.access(folder / SERVER_FILE, os.F_OK):
        return lambda: Location.parse(split_servers(_actor_file("server")), token or _actor_file("token"))
    return lambda: Location.parse([local_address(folder)], token or local_token(folder))


def own_namespace() -> str | None:
    """That of the token that `connect()` would use. Whatever keeps it from being found is for `connect` to report."""
    with suppress(BerthError):
        return namespace_in(locator(None, None)().token)
    return None


def default_namespace() -> str:
    return own_namespace() or DEFAULT_NAMESPACE


def _admin_token(servers: list[str], folder: Path) -> str:
    """The local server's token, which is never sent to any other."""
    with suppress(Unavailable):
        if servers == [local_address(folder)]:
            return local_token(folder)
    raise Unauthorized("BERTH_TOKEN is not set. Make one beside the server, with `berth token create`.")


def _actor_file(name: str) -> str:
    with suppress(OSError):
        if text := (ACTOR_FOLDER / name).read_text(errors="replace").strip():
            return text
    raise Unavailable(f"There is nothing in {ACTOR_FOLDER / name}. Give this actor's task `api: {{role: viewer}}`.")


def data_folder() -> Path:
    if chosen := os.environ.get("BERTH_DATA_DIR"):
        return Path(chosen).expanduser().absolute()
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    # The XDG specification says to ignore a relative path.
    return (state if state.is_absolute() else Path.home() / ".local" / "state") / "berth"


def local_address(folder: Path) -> str:
    """Where the server that last ran in `folder` listened."""
    path = folder / SERVER_FILE
    try:
        return str(json.loads(path.read_bytes())["api"])
    except FileNotFoundError:
        cause = f"No server is running in {folder}"
    except OSError as error:
        cause = f"Cannot read {path}: {error.strerror}"
    except (ValueError, LookupError, TypeError):
        cause = f"{path} does not hold a server's address"
    raise Unavailable(f"{cause}. Start one with `berth up`, or set BERTH_SERVER and BERTH_TOKEN.")


def local_public_host(folder: Path) -> str:
    """The host at which other machines reach the server in `folder`."""
    return str(json.loads((folder / SERVER_FILE).read_bytes()).get("host", ""))


def local_token(folder: Path) -> str:
    path = folder / TOKEN_FILE
    try:
        return path.read_text(errors="replace")
    except OSError as error:
        mend = "Run as the server's user, or set BERTH_TOKEN."
        raise Unauthorized(f"Cannot read {path}: {error.strerror}. {mend}") from None
