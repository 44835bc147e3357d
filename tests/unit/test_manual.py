"""The manual and the product agree: its links lead somewhere, its examples are accepted, and it leaves nothing out."""

import re
import shlex
import textwrap
from itertools import groupby

import click
import msgspec
import pytest
import yaml

from berth.cli import berth
from berth.formats.native import applied_kinds, manifest_type, read_documents
from berth.model.api.status import Reason, State
from berth.model.errors import Invalid
from berth.server.api.routes import ROUTES
from tests.manual import PAGES, README, ROOT

COMMANDS, MANIFESTS, CONVENTIONS, API = (
    PAGES[ROOT / f"docs/reference/{name}.md"] for name in ("cli", "manifests", "conventions", "api")
)
EXAMPLES = sorted(path for path in (ROOT / "examples").rglob("*") if path.suffix in (".py", ".yaml"))
BEFORE_A_COMMAND = re.compile(r"--|until|sudo|\w+=.*")
OF_OTHER_PROGRAMS = {"images", "scrape_configs"}
"""Keys by which to know the YAML that is not for Berth."""

each_page = pytest.mark.parametrize("page", PAGES.values(), ids=lambda page: page.path.name)


# Links.


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in page.links:
        name, _, anchor = link.partition("#")
        target = (page.path.parent / name).resolve() if name else page.path
        assert target.exists(), link
        assert not anchor or PAGES[target].anchors.count(anchor) == 1, link


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {ROOT / link.partition("#")[0] for link in README.links} == {README.path}


def test_the_pages_that_the_code_names_exist():
    sources = (path for folder in ("src", "examples", "benchmarks", "deploy") for path in (ROOT / folder).rglob("*.*"))
    texts = (path.read_text(errors="replace") for path in sources if path.suffix != ".pyc" and path.is_file())
    assert {ROOT / name for text in texts for name in re.findall(r"\bdocs/[\w/]+\.md", text)} <= set(PAGES)


# Commands.


def commands_in(script):
    """The words after each `berth` that a shell script runs."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for _, group in groupby(lexer, key=lambda word: word[:1] in "()|;&>"):
            words = list(group)
            for at, word in enumerate(words):
                if word == "berth" and (at == 0 or BEFORE_A_COMMAND.fullmatch(words[at - 1])):
                    yield words[at + 1 :]


def resolve(words):
    """The command that the first words name, and the words that are left."""
    command = berth
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        command, words = command.get_command(click.Context(command), words[0]), words[1:]
        assert command, "no such command"
    return command, words


def flags_of(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")}


def check_script(script):
    for words in commands_in(script):
        command, arguments = resolve(words)
        try:
            command.make_context(shlex.join(["berth", *words]), list(arguments)).close()
        except click.BadParameter as error:
            # The reader has files and variables that this test has not.
            if not re.search(r"does not exist|'\$\w+'", error.message):
                raise
    for name in re.findall(r"\bexamples/[\w/.-]*\w", script):
        assert (ROOT / name).exists(), name


def check_mention(span):
    """A sentence may leave arguments out or have placeholders for them, so only commands and flags are checked."""
    words = re.sub(r"[][|]", " ", span.partition(" -- ")[0]).split()[1:]
    command, rest = resolve(words)
    assert {word for word in rest if re.match(r"--?[a-z]", word)} <= flags_of(command) | {"--help", "-it"}, span


@each_page
def test_every_command_line_parses(page):
    for _, script in page.blocks("sh"):
        check_script(script)
    for span in page.spans:
        if span.startswith("berth "):
            check_mention(span)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_every_command_line_at_the_head_of_an_example_parses(example):
    check_script("\n".join(re.findall(r"^#? {3,4}((?:\w+=\S+ )?berth .*)", example.read_text(), re.MULTILINE)))


@pytest.mark.parametrize(
    "script",
    [
        "berth aply -f a.yaml",
        "berth apply",
        "berth apply -f examples/none.yaml",
        "cat a | berth apply -f - --wait  # a comment",
        "A=1 berth actor sleep c1 &",
        "export A=$(sudo berth token create --role king)",
        "until berth status now; do sleep 1; done",
    ],
)
def test_a_wrong_command_line_is_noticed(script):
    with pytest.raises((AssertionError, click.UsageError)):
        check_script(script)


# Manifests and Python.


def homes_for(fragment):
    """The documents that a part of a spec could be a part of."""
    for runtime in ({"runtime": "process"}, {"runtime": "gvisor"}, {"runtime": "podman", "image": "app"}):
        given = fragment.get("task", {})
        task = runtime | ({} if "processes" in given else {"command": ["app"]}) | given
        stage = {"name": "a", "workers": 2, "heartbeat": {}} | fragment | {"task": task}
        yield "Service", fragment | {"task": task}
        yield "Service", {"task": task | fragment}
        yield "Stream", {"stages": [stage]}


def refusals(document):
    """Why each of the ways to read it fails, or nothing if one does not."""
    head = {"apiVersion": "berth/v1", "metadata": {"name": "example"}}
    parts = [head | {"kind": kind, "spec": spec} for kind, spec in homes_for(document)]
    found = []
    for whole in [document] if "kind" in document else parts:
        try:
            read_documents([whole])
            return []
        except Invalid as error:
            found.append(error.message)
    return found


@each_page
def test_every_manifest_is_accepted_and_all_python_compiles(page):
    for _, text in page.blocks("yaml"):
        for document in yaml.safe_load_all(text):
            assert OF_OTHER_PROGRAMS & set(document) or not refusals(document), text
    for _, text in page.blocks("python"):
        compile("async def example():\n" + textwrap.indent(text, " "), page.path.name, "exec")


def test_a_wrong_part_of_a_manifest_is_noticed():
    assert refusals({"task": {"outbound": "sometimes"}})
    assert refusals({"dependOn": {"store": "running"}})


# What the reference must have.


def leaves(command, path=()):
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from leaves(command.get_command(context, name), (*path, name))
    else:
        yield path, command


def words_in_code(*pages):
    return {word for page in pages for span in page.spans for word in re.findall(r"[\w-]+", span)}


def test_the_reference_has_every_command_and_flag():
    listed = words_in_code(COMMANDS)
    for path, command in leaves(berth):
        assert set(path) <= listed
        options = (each for each in command.params if isinstance(each, click.Option) and not each.hidden)
        assert [each.opts for each in options if not listed & set(each.opts)] == [], path


def test_the_reference_has_every_field_state_and_reason():
    _, types = msgspec.json.schema_components([manifest_type(kind) for kind in applied_kinds()])
    fields = {field for schema in types.values() for field in schema.get("properties", ())}
    assert fields - words_in_code(MANIFESTS) == set()
    assert {*State, *Reason} - words_in_code(CONVENTIONS) == set()


def test_the_reference_has_every_route():
    paths = {word for route in ROUTES for word in route.path.split("/") if re.fullmatch(r"[\w-]+", word)}
    assert paths - words_in_code(API) == set()
