"""The `runtimeConfig` of a `podman` or `containerd` workload, as a task.

Options that Berth has a field for become that field. The rest go to `podman run` as they are, as they do in Ankaios.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from berth.formats.foreign.context import ReadContext, literal
from berth.formats.foreign.cursor import Cursor
from berth.model.spec.tasks import OWN_NETWORK
from berth.validation.tasks import VARIABLE
from berth.validation.wording import quoted

_MAPPING = re.compile(r"(?:0\.0\.0\.0:)?([1-9][0-9]{0,4}):([1-9][0-9]{0,4})(?:/tcp)?")
_NETWORKS = ("--network", "--net", "--pod")
_NO_EFFECT = {
    "--rm": "Berth removes every container itself, and keeps its exit code and log",
    "-d": "every container is detached",
    "--detach": "every container is detached",
    "--log-driver": "Berth keeps the log",
    "--log-opt": "Berth keeps the log",
    "--snapshotter": "Podman runs the container",
}
_OWN_FILES = ("--cidfile", "--pidfile", "--conmon-pidfile")
_VALUED = {"-p", "--publish", "-e", "--env", "--entrypoint", "--restart", "--log-driver", "--log-opt", "--snapshotter"}
_HARMLESS = {"--log-level", "--events-backend", "--cgroup-manager", "--namespace", "-n", "--snapshotter"}
_HARMLESS_SWITCHES = {"--debug", "--debug-full", "--syslog", "--noout", "--quiet", "-q", "--replace", "--force"}


class _Option(NamedTuple):
    flag: str
    value: str
    words: list[str]
    cursor: Cursor


def read_container(config: Cursor, context: ReadContext) -> dict[str, Any]:
    check_tool_options(config["generalOptions"])
    task: dict[str, Any] = {"runtime": "podman", "image": context.image(config["image"])}
    options = list(_options(config["commandOptions"], _VALUED | {*_NETWORKS, *_OWN_FILES}))
    env: dict[str, str] = {}
    ports: list[dict[str, int]] = []
    passed: list[str] = []
    entrypoint: list[str] | None = None
    for flag, value, words, cursor in options:
        name, equals, text = value.partition("=")
        if flag in ("-p", "--publish") and (mapping := _MAPPING.fullmatch(value)):
            ports.append({"host": int(mapping[1]), "container": int(mapping[2])})
        elif flag in ("-e", "--env") and not equals:
            cursor.refuse(f"{quoted(name)} would come from the agent, whose variables no task gets. Write NAME=VALUE.")
        # Berth gives PORT a meaning and a value of its own, which only an option overrides.
        elif flag in ("-e", "--env") and name != "PORT" and VARIABLE.fullmatch(name):
            env[name] = text
        elif flag == "--entrypoint":
            entrypoint = _entrypoint(value)
        elif flag in _NO_EFFECT:
            cursor.warn(f"{flag} has no effect: {_NO_EFFECT[flag]}.")
        elif flag in _OWN_FILES:
            cursor.refuse(f"Berth needs {flag} for itself, so your file would not be written. Remove it.")
        elif flag == "--restart" and value not in ("no", "never"):
            cursor.refuse('Podman would restart the container unseen by Berth. Remove it, and set "restartPolicy".')
        else:
            passed += words
    # Without ports, Berth would put a container on the host's network, and Ankaios does not.
    if not ports and not any(option.flag in _NETWORKS for option in options):
        passed.append(OWN_NETWORK)
    args = config["commandArgs"].texts()
    program = {"args": literal(args)} if entrypoint is None else {"command": literal(entrypoint + args)}
    return task | program | {"env": env, "ports": ports, "podmanOptions": passed}


def check_tool_options(options: Cursor) -> None:
    """Those for Podman itself, or for `kube play` and `kube down`, none of which Berth can pass on."""
    for option in _options(options, _HARMLESS):
        if option.flag not in _HARMLESS | _HARMLESS_SWITCHES:
            hint = "Remove it, or set it in the node's containers.conf."
            option.cursor.refuse(f"Berth cannot pass {quoted(option.flag)} to Podman. {hint}")
    if options.value:
        options.warn("these options have no effect in Berth.")


def _options(options: Cursor, valued: set[str]) -> Iterator[_Option]:
    """Only a flag in `valued` takes the next word with it. Any other's value follows as if it were a flag."""
    items = iter(options)
    for item in items:
        word = item.text("")
        flag, equals, value = word.partition("=")
        if not word.startswith("--") and word[:2] in valued and word[2:]:
            yield _Option(word[:2], word[2:].removeprefix("=").lstrip(), [word], item)
        elif flag in valued and not equals:
            if (following := next(items, None)) is None:
                item.refuse(f"{flag} has no value. Add one after it.")
            yield _Option(flag, following.text(""), [word, following.text("")], item)
        else:
            yield _Option(flag, value, [word], item)


def _entrypoint(text: str) -> list[str]:
    """Podman takes a JSON list of words, or else one word."""
    try:
        words = json.loads(text)
    except (ValueError, RecursionError):
        words = None
    if isinstance(words, list) and all(isinstance(word, str) for word in words):
        return words
    return [text] if text else []
