"""The arguments and options that several commands share, and how the shell completes them."""

from collections.abc import Callable
from itertools import islice
from typing import Any, TypeVar

import click

from berth.client import connect
from berth.client.location import default_namespace
from berth.model.errors import BerthError, Invalid
from berth.model.names import DEFAULT_NAMESPACE, PYTHON_TEMPLATE, Kind, check_name
from berth.model.quantities import seconds
from berth.model.timeouts import stretched

F = TypeVar("F", bound=Callable[..., Any])
Completer = Callable[[click.Context, click.Parameter, str], list[str]]

_MAX_NAMES_SEARCHED = 2000


def combined(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Several click decorators as one, in this order."""

    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def parsed_by(parse: Callable[..., object]) -> Callable[[click.Context, click.Parameter, object], object]:
    """A click callback that reports `Invalid` as a usage error of its option."""

    def callback(ctx: click.Context, param: click.Parameter, value: object) -> object:
        try:
            return None if value is None else parse(value)
        except Invalid as error:
            raise click.BadParameter(error.message) from None

    return callback


def subject(word: str, name: str | None) -> tuple[Kind, str | None]:
    """Read `KIND [NAME]`, or `KIND/NAME`."""
    if name is None and "/" in word:
        word, _, name = word.partition("/")
    return Kind.parse(word), name


def named_subject(word: str, name: str | None) -> tuple[Kind, str]:
    kind, name = subject(word, name)
    if name is None:
        raise Invalid(f"Which {kind}? Give its name after the kind; `berth get {kind.plural}` lists them.")
    return kind, name


def named_subjects(word: str, names: tuple[str, ...]) -> list[tuple[Kind, str]]:
    """Read `KIND NAME...`, or `KIND/NAME...`."""
    if "/" in word:
        return [named_subject(each, None) for each in (word, *names)]
    return [named_subject(word, name) for name in names or [None]]


def complete_kinds(ctx: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    return [kind.plural for kind in Kind if kind.plural.startswith(prefix.lower())]


def complete_names(kind: Kind | None = None) -> Completer:
    """Completes the names of live objects: of `kind`, or else of the kind typed before."""

    def complete(ctx: click.Context, param: click.Parameter, prefix: str) -> list[str]:
        namespace = ctx.params.get("namespace")
        try:
            with connect() as client:
                found = client.objects(kind or ctx.params.get("word") or "", namespace=namespace)
                names = (each["metadata"]["name"] for each in islice(found, _MAX_NAMES_SEARCHED))
                return [name for name in names if name.startswith(prefix)]
        except BerthError:
            return []

    return complete


def subject_arguments(command: F) -> F:
    """`KIND NAME`, passed as `word` and `name`, for `subject` or `named_subject` to read."""
    command = click.argument("name", required=False, shell_complete=complete_names())(command)
    return click.argument("word", metavar="KIND", shell_complete=complete_kinds)(command)


def name_argument(kind: Kind) -> Callable[[F], F]:
    return click.argument("name", shell_complete=complete_names(kind))


def name_and_namespace(kind: Kind) -> Callable[[F], F]:
    return combined(name_argument(kind), namespace_option())


def template_option(text: str) -> Callable[[F], F]:
    complete = complete_names(Kind.ACTOR_TEMPLATE)
    return click.option(
        "--template", default=PYTHON_TEMPLATE, show_default=True, metavar="NAME", shell_complete=complete, help=text
    )


def namespace_option(
    default: Callable[[], str] | None = default_namespace,
    text: str = f"The namespace.  [default: the token's own, or {DEFAULT_NAMESPACE}]",
) -> Callable[[F], F]:
    def read(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
        # As with kubectl, it may also come before the command.
        value = ctx.find_root().params.get("namespace") if value is None else value
        if value is None:
            return default() if default else None
        return check_name(value).lower()

    return click.option("-n", "--namespace", metavar="NS", callback=read, help=text)


def output_option(*forms: str) -> Callable[[F], F]:
    choice = click.Choice(forms, case_sensitive=False)
    return click.option("-o", "--output", type=choice, help="The form of the output.")


def read_pairs(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise click.BadParameter(f'"{pair[:80]}" has no value. Write NAME=VALUE.')
    return dict(pair.split("=", 1) for pair in pairs)


all_namespaces_option = click.option("-A", "--all-namespaces", is_flag=True, help="Look in every namespace.")

stage_option = click.option("--stage", metavar="STAGE", help="Of a stream. It may be left out if there is only one.")

timeout_option = click.option(
    "--timeout",
    "timeout_s",
    default=f"{stretched(60):g}s",
    show_default=True,
    metavar="DURATION",
    callback=parsed_by(seconds),
    help="How long to wait.",
)

_no_wait_option = click.option("--no-wait", is_flag=True, help="Return once the change is stored.")
wait_options = combined(_no_wait_option, timeout_option)


def parse_pairs(texts: tuple[str, ...]) -> dict[str, str]:
    terms = [term.partition("=") for text in texts for term in text.split(",") if term]
    if wrong := [name + equals + value for name, equals, value in terms if not (name and equals)]:
        raise Invalid(f'"{wrong[0]}" is not a name=value pair.')
    return {name.strip(): value.strip() for name, _, value in terms}


def parse_labels(texts: tuple[str, ...]) -> dict[str, str]:
    from berth.validation.rules import TITLE_RULES

    return dict(TITLE_RULES["labels"](parse_pairs(texts)))


def parse_taints(texts: tuple[str, ...]) -> dict[str, str]:
    """A taint is a label whose value may be left out."""
    terms = [term if "=" in term else f"{term}=" for text in texts for term in text.split(",")]
    return parse_labels(tuple(terms))
