"""What a Dockerfile's instructions mean, as a recipe."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from berth.formats.dockerfile.syntax import BadLine, Instruction, instructions
from berth.model import words
from berth.model.api import builds as steps
from berth.model.api.builds import MAX_STAGES, MAX_STEPS, Stage, Step
from berth.model.errors import Invalid
from berth.model.names import suggestion

MAX_BYTES = 1 << 20
UPLOAD = "context"

_FLAGS = {"FROM": {"platform"}, "COPY": {"from", "chown", "chmod", "link"}, "ADD": {"chown", "chmod", "link"}}
_DESCRIPTIVE = ("LABEL", "MAINTAINER", "EXPOSE")
_LEFT_TO_THE_TASK = {
    "HEALTHCHECK": "the task's `ready` and `live` take its place",
    "VOLUME": "the task's `volumes` take its place",
}
_REFUSED = {
    "ONBUILD": "Put the instruction in the Dockerfile that is built on this image.",
    "STOPSIGNAL": "Remove it, and have the program stop at SIGTERM.",
}
_SUPPORTED = ("FROM", "RUN", "COPY", "ADD", "ENV", "ARG", "WORKDIR", "USER", "SHELL", "CMD", "ENTRYPOINT")
_REMOTE = re.compile(r"[a-z+]+://|git@")


class Dockerfile(NamedTuple):
    stages: list[Stage]
    sources: list[str]
    """The paths and patterns that it may copy from its folder."""
    warnings: list[str]


def read_dockerfile(data: bytes, name: str, arguments: Mapping[str, str], target: str | None = None) -> Dockerfile:
    """`name` is the file's, for messages. `arguments` give values to its ARGs."""
    if len(data) > MAX_BYTES:
        raise Invalid(f"{name} is larger than {MAX_BYTES >> 20} MiB.")
    reader = _Reader(name, arguments)
    try:
        for each in instructions(decode(data)):
            try:
                reader.add(each)
            except Invalid as error:
                raise BadLine(each.line, error.message) from None
    except BadLine as error:
        raise Invalid(f"{name}:{error.line}: {error.message}") from None
    return reader.finish(target)


def decode(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadLine(data.count(b"\n", 0, error.start) + 1, "it is not UTF-8. Save the file as that.") from None


class _Reader:
    def __init__(self, name: str, arguments: Mapping[str, str]) -> None:
        self._file, self._given, self._unused = name, arguments, set(arguments)
        self._stages: list[Stage] = []
        self._names: dict[str, int] = {}
        self._globals: dict[str, str] = {}
        """The ARGs before the first FROM."""
        self._sources: list[str] = []
        self._warnings: list[str] = []
        self._numbers: list[int] = []
        """The place among the stages of each FROM. An image that is only copied from is a stage too."""

    def add(self, instruction: Instruction) -> None:
        name, title = instruction.name, self._title(instruction)
        if name in _REFUSED:
            raise Invalid(f"{name} is not supported. {_REFUSED[name]}")
        if name in _LEFT_TO_THE_TASK:
            self._warnings.append(f"{self._file}:{instruction.line}: {name} is left out: {_LEFT_TO_THE_TASK[name]}.")
        elif name not in _DESCRIPTIVE:
            if name not in _SUPPORTED:
                raise Invalid(f'"{name[:40]}" is not an instruction. {suggestion(name, [*_SUPPORTED])}')
            if unknown := instruction.flags.keys() - _FLAGS.get(name, ()):
                raise Invalid(f"{name} --{min(unknown)} is not supported. Remove it.")
            if not instruction.text:
                raise Invalid(f"{name} needs an argument.")
            self._add_supported(instruction, title)

    def finish(self, target: str | None) -> Dockerfile:
        if not self._stages:
            raise Invalid(f"{self._file} has no FROM. Begin it with `FROM host`, or with an image's name.")
        if target is not None and target.lower() not in self._names:
            raise Invalid(f'{self._file} has no stage "{target}". {suggestion(target, [*self._names])}')
        self._warnings += [f"{self._file} has no ARG {name}." for name in sorted(self._unused)]
        last = self._numbers[-1 if target is None else self._names[target.lower()]]
        return Dockerfile(self._stages[: last + 1], self._sources, self._warnings)

    def _title(self, instruction: Instruction) -> str:
        flags = (f"--{name}={value}" if value else f"--{name}" for name, value in instruction.flags.items())
        text = " ".join((instruction.name, *flags, *instruction.text.split()))
        return f"{self._file}:{instruction.line}: {text if len(text) <= 120 else text[:117] + '...'}"

    def _add_supported(self, instruction: Instruction, title: str) -> None:
        if instruction.name == "FROM":
            self._begin_stage(instruction, title)
        elif self._stages:
            step = replace(self._step(instruction), title=title)
            self._stages[-1] = replace(self._stages[-1], steps=(*self._stages[-1].steps, step))
        elif instruction.name == "ARG":
            self._globals |= {
                name: words.expand(it, self._globals) for name, it in self._arguments(instruction).items()
            }
        else:
            raise Invalid(f"{instruction.name} comes before the first FROM. Only ARG may.")
        if len(self._stages) > MAX_STAGES or sum(len(each.steps) for each in self._stages) > MAX_STEPS:
            raise Invalid(f"a build can have {MAX_STAGES} stages and {MAX_STEPS} steps.")

    def _begin_stage(self, instruction: Instruction, title: str) -> None:
        image, *rest = (words.expand(each, self._globals) for each in words.split(instruction.text))
        if len(rest) not in (0, 2) or (rest and rest[0].upper() != "AS") or not image:
            raise Invalid("write FROM IMAGE, or FROM IMAGE AS NAME.")
        if instruction.flags.get("platform", "$BUILDPLATFORM").strip("${}") not in ("BUILDPLATFORM", "TARGETPLATFORM"):
            raise Invalid("FROM --platform is not supported: an image is built for its node's CPU. Remove it.")
        if image == "scratch":
            raise Invalid("FROM scratch is not supported. Name a small image, or `host`.")
        earlier = self._names.get(image.lower())
        if rest and self._names.setdefault(rest[1].lower(), len(self._numbers)) != len(self._numbers):
            raise Invalid(f'another stage is called "{rest[1]}".')
        self._numbers.append(len(self._stages))
        self._stages.append(Stage(base=image if earlier is None else self._numbers[earlier], title=title))

    def _step(self, instruction: Instruction) -> Step:
        text, listed = instruction.text, _as_list(instruction.text)
        match instruction.name:
            case "RUN" if listed == ():
                raise Invalid("RUN needs a command.")
            case "RUN":
                return steps.Run(command=listed or _script(instruction))
            case "COPY" | "ADD":
                return self._copy(instruction, tuple(map(words.with_variables, listed)) if listed else None)
            case "ENV":
                return steps.Env(values=_variables(text))
            case "ARG":
                return steps.Arg(values=self._arguments(instruction))
            case "WORKDIR":
                return steps.Workdir(path=_checked(text))
            case "USER":
                return steps.User(user=_checked(text))
            case "SHELL" if listed:
                return steps.Shell(command=listed)
            case "SHELL":
                raise Invalid('write SHELL as a JSON list, such as ["/bin/bash", "-c"].')
            case "CMD":
                return steps.Cmd(command=text if listed is None else listed)
        return steps.Entrypoint(command=text if listed is None else listed)

    def _arguments(self, instruction: Instruction) -> dict[str, str]:
        values = {}
        for name, has_default, default in (each.partition("=") for each in words.split(instruction.text)):
            self._unused.discard(name)
            if name in self._given:
                values[name] = words.literal(self._given[name])
            elif has_default:
                values[name] = _checked(default)
            elif name in self._globals:
                values[name] = words.literal(self._globals[name])
        return values

    def _copy(self, instruction: Instruction, listed: tuple[str, ...] | None) -> Step:
        name, flags = instruction.name, instruction.flags
        if instruction.here_documents:
            raise Invalid(f"{name} of a here-document is not supported. Write `RUN cat <<EOF >FILE`.")
        *sources, destination = map(_checked, listed or words.split(instruction.text))
        if not sources:
            raise Invalid(f"{name} needs a source and a destination.")
        if any(_REMOTE.match(each.lstrip("\"'")) for each in sources):
            raise Invalid(f"{name} from a URL is not supported. Fetch it in a RUN, as with curl or git.")
        if not re.fullmatch(r"[0-7]{3,4}", mode := flags.get("chmod", "000")):
            raise Invalid(f"--chmod={mode[:20]} is not supported. Write an octal mode, such as 755.")
        fields: dict[str, Any] = {"owner": flags.get("chown"), "mode": int(mode, 8) if "chmod" in flags else None}
        if "from" in flags:
            fields["stage"] = self._stage_called(words.expand(flags["from"], self._globals), self._title(instruction))
        else:
            fields |= {"upload": UPLOAD, "unpack": name == "ADD"}
            # Only the server knows the variables, so such a source may be anything.
            self._sources += ["." if "$" in each else words.expand(each, {}) for each in sources]
        return steps.Copy(sources=tuple(sources), destination=destination, **fields)

    def _stage_called(self, word: str, title: str) -> int:
        number = int(word) if re.fullmatch("[0-9]{1,4}", word) else self._names.get(word.lower())
        if number is None:
            self._stages.insert(-1, Stage(base=word, title=title))
            self._numbers[-1] += 1
            return len(self._stages) - 2
        if number >= len(self._numbers) - 1:
            raise Invalid(f"--from={word} names no earlier stage.")
        return self._numbers[number]


def _as_list(text: str) -> tuple[str, ...] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(listed := json.loads(text), list) and all(isinstance(each, str) for each in listed):
            return tuple(listed)
    return None


def _checked(word: str) -> str:
    """A mistake in it is found now, and not when its step is reached."""
    words.expand(word, dict.fromkeys(re.findall(r"\w+", word), "x"))
    return word


def _variables(text: str) -> dict[str, str]:
    name, value = (*text.split(None, 1), "")[:2]
    if "=" not in name and value:
        return {name: _checked(value)}
    pairs = [each.partition("=") for each in words.split(text)]
    if not all(name and sign for name, sign, _ in pairs):
        raise Invalid("write ENV NAME=VALUE, with quotes around a value that has spaces.")
    return {words.expand(name, {}): _checked(value) for name, _, value in pairs}


def _script(instruction: Instruction) -> str:
    """A here-document by itself is the script. Any other is the shell's to read."""
    match instruction.here_documents:
        case [only] if only.marker == instruction.text and only.text.startswith("#!"):
            quoted = words.literal(only.text)
            return f's=$(mktemp) && printf %s {quoted} >"$s" && chmod +x "$s" && "$s" && rm "$s"'
        case [only] if only.marker == instruction.text:
            return only.text
    return instruction.text + "".join(f"\n{each.text}{each.end}" for each in instruction.here_documents)
