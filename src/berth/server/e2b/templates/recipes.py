"""From E2B's description of a template to a recipe, and to the ActorTemplate that runs the result."""

import re
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from berth.kinds.actor.spec import ActorTemplateSpec, Start
from berth.model import words
from berth.model.api import builds as steps
from berth.model.api.builds import Recipe, Stage, Step
from berth.model.errors import Invalid
from berth.model.images import BuiltImage
from berth.model.spec.tasks import HOST_IMAGE, PUBLIC, Outbound
from berth.server.e2b.wire import Request, unsupported

DEFAULT_IMAGES = ("e2bdev/base", "e2bdev/base:latest")
"""They stand for the template `base`."""
READY_TIMEOUT_S = 300
BASE_STEP, LAST_STEP = "base", "finalize"

_USER, _ROOT = "user", "root"
_SHELL = ("/bin/sh", "-c", 'exec "$(command -v bash || echo sh)" -c "$0"')
_NUMBERED = re.compile(r"Step (\d+)/")
_ADD_USER = """grep -q "^$0:" /etc/passwd && exit
id=1000; while grep -q "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
echo "$0:x:$id:$id::/home/$0:$(command -v bash || echo /bin/sh)" >>/etc/passwd && echo "$0:x:$id:" >>/etc/group &&
mkdir -p "/home/$0" && chown "$id:$id" "/home/$0"
"""
_STARTUP = f"""shell=$(command -v bash || echo sh) until=$(($(date +%s) + {READY_TIMEOUT_S}))
"$shell" -c "$0" </dev/null &
running=$!
check() {{
    [ "$running" ] && ! kill -0 "$running" 2>/dev/null || return 0
    wait "$running" || {{ echo "The start command exited with $?."; exit 1; }}
    running=
}}
until "$shell" -c "$1"; do
    check
    [ "$(date +%s)" -lt "$until" ] || {{ echo "The ready command has failed for {READY_TIMEOUT_S} s."; exit 1; }}
    sleep 0.2
done
check
"""


class Instruction(Request):
    type: str
    args: list[str] = []
    files_hash: str | None = None
    force: bool | None = None
    force_upload: bool | None = None


class Description(Request):
    from_image: str | None = None
    from_template: str | None = None
    from_image_registry: dict[str, Any] | None = None
    force: bool = False
    steps: list[Instruction] = []
    start_cmd: str | None = None
    ready_cmd: str | None = None


class Translation:
    def __init__(self, description: Description, like: ActorTemplateSpec, image: str | None) -> None:
        """The result is `like` that template, on `image` if that is not the template's own."""
        self._description, self._like, self._base = description, like, image or like.task.image or HOST_IMAGE
        self._user = _USER if image else like.task.command_user or _ROOT
        self._is_at_home = bool(image) or like.task.working_folder == _home(self._user)
        self._title = title = f"FROM {description.from_image or description.from_template}"
        texts = {name: words.literal(value) for name, value in like.task.env.items() if isinstance(value, str)}
        first: list[Step] = [steps.Shell(command=_SHELL), steps.Arg(values=texts)]
        first += self._become(self._user, may_be_new=bool(image))
        if like.task.working_folder and not self._is_at_home:
            first.append(steps.Workdir(path=words.literal(like.task.working_folder)))
        self._steps = [replace(step, title=title) for step in first]
        for number, each in enumerate(description.steps, start=1):
            title = f"Step {number}/{len(description.steps)}: {each.type} {' '.join(each.args)[:200]}"
            self._steps += [replace(step, title=title, fresh=bool(each.force)) for step in self._translate(each)]

    def recipe(self, memory: str, registry_secret: str | None) -> Recipe:
        return Recipe(
            stages=(Stage(base=self._base, title=self._title, steps=tuple(self._steps)),),
            no_cache=self._description.force,
            memory=memory,
            registry_secret=registry_secret or self._like.task.registry_secret,
            command_user=_USER if self._like.task.command_user == _USER else None,
        )

    def template(self, image: str, built: BuiltImage, memory: str, registry_secret: str | None) -> ActorTemplateSpec:
        like, start, ready = self._like, self._description.start_cmd, self._description.ready_cmd
        task = replace(
            like.task,
            image=image,
            registry_secret=registry_secret or like.task.registry_secret,
            user="0",
            command_user=self._user,
            working_folder=built.settings.working_folder,
            env={name: value for name, value in like.task.env.items() if name not in built.settings.env},
            limits=replace(like.task.limits, memory=memory),
        )
        if not (start or ready):
            return replace(like, task=task)
        # Its sandboxes are clones of one that has become ready, whose programs must not find other files later.
        task = replace(task, startup=("/bin/sh", "-c", _STARTUP, start or ":", ready or ":"), volumes=())
        recovery = replace(like.recovery, start_timeout=f"{READY_TIMEOUT_S + 60}s", max_failures=2)
        return replace(
            like, task=replace(task, outbound=Outbound(allow=(PUBLIC,))), start=Start.CLONE, recovery=recovery
        )

    def _translate(self, instruction: Instruction) -> list[Step]:
        match instruction.type.upper(), instruction.args:
            case "RUN", [command, *user] if len(user) <= 1:
                return [steps.Run(command=command, user=next(iter(user), None))]
            case "COPY", [source, destination, *rest] if instruction.files_hash and len(rest) <= 2:
                return [self._copy(instruction.files_hash, source, destination, *rest)]
            case "ENV" | "ARG" as name, pairs if len(pairs) % 2 == 0:
                values = dict(zip(pairs[::2], map(words.with_variables, pairs[1::2]), strict=True))
                return [steps.Env(values=values) if name == "ENV" else steps.Arg(values=values)]
            case "WORKDIR", [path]:
                self._is_at_home = False
                return [steps.Workdir(path=words.literal(path))]
            case "USER", [user, *_]:
                return self._become(user, may_be_new=True)
        raise unsupported(f"a step {instruction.type[:20]} with these arguments")

    def _become(self, user: str, *, may_be_new: bool) -> list[Step]:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]{0,31}", user):
            raise Invalid(f'"{user[:40]}" is not the name of a user.')
        self._user = user
        adding = [steps.Run(command=("/bin/sh", "-c", _ADD_USER, user), user="0")] * (may_be_new and user != _ROOT)
        return [*adding, steps.User(user=user), *[steps.Workdir(path=_home(user))] * self._is_at_home]

    def _copy(self, upload: str, source: str, destination: str, owner: str = "", mode: str = "") -> Step:
        """The upload has only what a pattern matches, and that keeps its path below the pattern's fixed part."""
        if not re.fullmatch("[0-7]{0,5}", mode):
            raise Invalid(f'"{mode[:20]}" is not an octal mode.')
        fixed = "/".join(takewhile(lambda name: not re.search(r"[*?\[{]", name), source.split("/")))
        return steps.Copy(
            sources=(words.literal(fixed or "."),),
            destination=words.literal(destination),
            upload=upload,
            owner=words.literal(owner or self._user),
            mode=int(mode, 8) & 0o7777 if mode else None,
        )


def step_called(title: str | None) -> str:
    """As a client knows it, which then points at the line of its program."""
    if numbered := _NUMBERED.match(title or ""):
        return numbered[1]
    return BASE_STEP if (title or "FROM").startswith("FROM") else LAST_STEP


def _home(user: str) -> str:
    return "/root" if user == _ROOT else f"/home/{user}"
