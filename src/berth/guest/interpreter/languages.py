"""How a language's kernel is started, and how a variable of its environment is set from within."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress

from ..wire import RequestError

MAX_SPEC_BYTES = 64 << 10
PYTHON = "python"

_ALIASES = {"py": PYTHON, "python3": PYTHON, "js": "javascript", "ts": "typescript"}
_NAME = re.compile(r"[a-z0-9][a-z0-9_.+-]{0,63}")
_SYSTEM_FOLDERS = ("/usr/local/share/jupyter", "/usr/share/jupyter")
_BASH_LINE_BYTES = 900
"""It reads from a terminal, which takes lines of 4 KiB."""
_EXTRA = "or with `image: host`, install Berth's extra `interpreter` on the node"


class Language:
    def __init__(
        self,
        name: str,
        argv: list[str],
        *,
        needs: str = "",
        script: bytes = b"",
        assign: Callable[[str, str | None], str] | None = None,
        reseed: str = "",
        spec: dict[str, object] | None = None,
    ) -> None:
        """`argv` is as in a kernelspec, and may name `{script}`. `assign` gives code, and None unsets."""
        self.name, self.argv, self.needs, self.script = name, argv, needs, script
        self.assign, self.reseed = assign, reseed
        self.is_built_in = spec is None
        own = (spec or {}).get("env")
        self.env = {str(name): str(value) for name, value in own.items()} if isinstance(own, dict) else {}
        self.interrupts_by_message = (spec or {}).get("interrupt_mode") == "message"


def _in_python(name: str, value: str | None) -> str:
    if value is None:
        return f"__import__('os').environ.pop({name!a}, None)"
    return f"__import__('os').environ[{name!a}] = {value!a}"


def _in_node(name: str, value: str | None) -> str:
    variable = f"process.env[{json.dumps(name)}]"
    return f"delete {variable};" if value is None else f"{variable} = {json.dumps(value)};"


def _in_bash(name: str, value: str | None) -> str:
    def quoted(data: bytes) -> str:
        return "$'" + "".join(f"\\x{byte:02x}" for byte in data) + "'"

    word, data = quoted(os.fsencode(name)), os.fsencode(value or "")
    pieces = (quoted(data[start : start + _BASH_LINE_BYTES]) for start in range(0, len(data), _BASH_LINE_BYTES))
    return f"unset {word}" if value is None else f"export {word}=" + "\\\n".join(pieces)


def _in_r(name: str, value: str | None) -> str:
    quoted, text = (json.dumps(each, ensure_ascii=False) for each in (name, value))
    return f"Sys.unsetenv({quoted})" if value is None else f"Sys.setenv({quoted} = {text})"


def _script(name: str) -> bytes:
    with open(os.path.join(os.path.dirname(__file__), "inside", name), "rb") as file:
        return file.read()


def _node(name: str, needs: str) -> Language:
    # Code that is given on the command line finds modules from the working folder.
    argv = ["node", "-e", "eval(fs.readFileSync(process.argv[1], 'utf8'))", "{script}", "{connection_file}", name]
    return Language(name, argv, needs=needs, script=_NODE_KERNEL, assign=_in_node)


_ASSIGNMENTS = {PYTHON: _in_python, "r": _in_r}
"""For installed kernels, by their language."""
_NODE_KERNEL = _script("node_kernel.js")
_BUILT_IN = {
    each.name: each
    for each in (
        Language(
            PYTHON,
            ["python3", "{script}", "-f", "{connection_file}"],
            needs=f"`python3` with the package ipykernel. Add it to the image, {_EXTRA}",
            script=_script("python_kernel.py"),
            assign=_in_python,
            reseed="get_ipython().reseed()",
        ),
        Language(
            "bash",
            ["python3", "-m", "bash_kernel", "-f", "{connection_file}"],
            needs=f"`python3` with the package bash_kernel. Add it to the image, {_EXTRA}",
            assign=_in_bash,
            reseed="RANDOM=$SRANDOM",
        ),
        _node("javascript", "`node`, in version 20 or newer"),
        _node("typescript", "`node`, in version 22.13 or newer"),
    )
}


def canonical(name: str) -> str:
    return _ALIASES.get(name.strip().lower(), name.strip().lower())


def is_built_in(name: str) -> bool:
    return name in _BUILT_IN


def find(name: str, environment: dict[bytes, bytes]) -> Language:
    """One that is built in, or else an installed kernelspec that has this name or is for this language."""
    if language := _BUILT_IN.get(name):
        return language
    for folder in _kernel_folders(environment) if _NAME.fullmatch(name) else ():
        with suppress(OSError, ValueError, LookupError, TypeError), open(f"{folder}/kernel.json", "rb") as file:
            spec = json.loads(file.read(MAX_SPEC_BYTES))
            if name in (os.path.basename(folder).lower(), language_name := str(spec["language"]).lower()):
                argv = [str(word).replace("{resource_dir}", folder) for word in spec["argv"]]
                return Language(name, argv, assign=_ASSIGNMENTS.get(language_name), spec=spec)
    known = ", ".join(_BUILT_IN)
    raise RequestError(
        "Invalid", f'No kernel for "{name[:64]}" is installed. Install its Jupyter kernel, or use {known}.'
    )


def _kernel_folders(environment: dict[bytes, bytes]) -> list[str]:
    """Where Jupyter looks. Any folder on PATH may be that of a Python with kernels of its own."""
    given, home, path = (os.fsdecode(environment.get(name, b"")) for name in (b"JUPYTER_PATH", b"HOME", b"PATH"))
    prefixes = (f"{os.path.dirname(each)}/share/jupyter" for each in path.split(":"))
    found: list[str] = []
    for root in filter(None, (*given.split(":"), f"{home}/.local/share/jupyter", *prefixes, *_SYSTEM_FOLDERS)):
        with suppress(OSError):
            found += (f"{root}/kernels/{name}" for name in sorted(os.listdir(f"{root}/kernels")))
    return found
