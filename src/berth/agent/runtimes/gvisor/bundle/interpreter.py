"""A copy of just enough of Berth's own Python to run the guest, for an image that has none."""

import json
import marshal
import re
import struct
import subprocess
import sys
from functools import cache
from importlib.util import MAGIC_NUMBER
from pathlib import Path, PurePosixPath

from berth.agent.host import HostError
from berth.agent.linux.spawn import run_blocking
from berth.agent.runtimes.common import guests
from berth.model.timeouts import stretched

NAME = "berth-guest"
"""What `ps` calls the guest. It does not say "python", or `pkill python` would end it."""

_ASK_TIMEOUT_S = stretched(30)
_LIST_MODULES = """\
import sys
sys.path.append(sys.argv[1])
import encodings.ascii, encodings.latin_1, json
for name in sys.argv[3:]:
    __import__(name)
files = {name: getattr(module, "__file__", None) for name, module in sys.modules.items()}
print(json.dumps({name: file for name, file in files.items() if file and name.partition(".")[0] != sys.argv[2]}))
"""
_LIBRARY = re.compile(r"^\s*(\S+) => (/.*) \(0x", re.MULTILINE)
_LOADER = re.compile(r"^\s*(/\S*/ld[-.\w]*) ", re.MULTILINE)
_STDLIB = PurePosixPath(sys.platlibdir, f"python{sys.version_info.major}.{sys.version_info.minor}")
_ELF_64_LITTLE = b"\x7fELF\x02\x01"


def command(folder: PurePosixPath) -> list[str]:
    """Runs the copy in `folder`, whatever C library the image has, if any. Python finds the rest from its own path."""
    return [str(folder / NAME), "--library-path", str(folder / "so"), str(folder / "bin/interpreter")]


def write_copy(folder: Path, package: Path, *imports: str) -> list[PurePosixPath]:
    """For a package that is staged beside it. Blocks. Returns the files that it has written."""
    programs, modules = _closure(package, imports)
    for name, source in (programs | modules).items():
        file = guests.make_room(folder, Path(name))
        file.write_bytes(_stripped(source) if name in programs else _compiled(source))
        file.chmod(0o755)
    return [*programs, *modules]


@cache
def _closure(package: Path, imports: tuple[str, ...]) -> tuple[dict[PurePosixPath, Path], dict[PurePosixPath, Path]]:
    """The ELF files and the modules that these imports need, by their paths in the copy."""
    python = Path(sys.executable).resolve()
    listing = _ask(python, "-I", "-S", "-B", "-c", _LIST_MODULES, package.parent, package.name, *imports)
    files: dict[str, str] = json.loads(listing)
    programs, modules = {PurePosixPath("bin/interpreter"): python}, {}
    for name, file in ((name, Path(file)) for name, file in files.items()):
        if file.suffix == ".so":
            programs[_STDLIB / "lib-dynload" / file.name] = file
        elif name != "os.path":
            parents = name.split(".") if file.stem == "__init__" else name.split(".")[:-1]
            modules[_STDLIB.joinpath(*parents, f"{file.stem}.pyc")] = file
    linked = _ask("ldd", *programs.values())
    if not (loader := _LOADER.search(linked)):
        raise HostError(f"{python} cannot be copied into the sandbox: it names no loader. Add python3 to the image.")
    programs |= {PurePosixPath("so", Path(name).name): Path(file) for name, file in _LIBRARY.findall(linked)}
    return programs | {PurePosixPath(NAME): Path(loader[1])}, modules


def _ask(*words: str | Path) -> str:
    try:
        return run_blocking(*words, timeout_s=_ASK_TIMEOUT_S).stdout or "{}"
    except subprocess.TimeoutExpired as error:
        raise HostError(f"Berth's Python cannot be copied into the sandbox: {words[0]} hangs.") from error


def _compiled(source: Path) -> bytes:
    code = compile(source.read_bytes(), source.name, "exec", dont_inherit=True, optimize=2)
    return MAGIC_NUMBER + bytes(12) + marshal.dumps(code)


def _stripped(source: Path) -> bytes:
    """An ELF file as far as its last segment. The debugging data after that can be most of it."""
    data = source.read_bytes()
    if not data.startswith(_ELF_64_LITTLE):
        return data
    (table,), (entry_bytes, count) = struct.unpack_from("<Q", data, 0x20), struct.unpack_from("<HH", data, 0x36)
    segments = (struct.unpack_from("<8xQ16xQ", data, table + index * entry_bytes) for index in range(count))
    return data[: max(table + count * entry_bytes, *(offset + size for offset, size in segments))]
