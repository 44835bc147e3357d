"""Reading Dockerfiles and .dockerignore, and the words in them."""

import random
import subprocess

import pytest

from berth.formats.dockerfile.context import Ignored, files_for
from berth.formats.dockerfile.recipe import read_dockerfile
from berth.model import words
from berth.model.api import builds as steps
from berth.model.errors import Invalid

SAMPLE = r"""# syntax=docker/dockerfile:1
ARG TAG=3
from python:$TAG as Tools
ARG TAG
RUN make \
    # A comment within it.

    install
FROM host
COPY --from=tools --chown=app --chmod=750 /out /opt/
COPY --from=busybox ["/bin/a b", "."]
ENV A="x y" B=$A
ENV OLD the rest
RUN cat <<-END >file
	# kept
	END
EXPOSE 80
VOLUME /data
ADD src/*.py ./
CMD []
"""


def read(text, **options):
    return read_dockerfile(
        text if isinstance(text, bytes) else text.encode(), "Dockerfile", options.pop("given", {}), **options
    )


def test_a_dockerfile_becomes_stages_of_steps():
    (tools, busybox, last), sources, warnings = read(SAMPLE, given={"TAG": "3.12", "SPARE": ""})
    assert (tools.base, busybox.base, last.base) == ("python:3.12", "busybox", "host")
    assert tools.steps[1] == steps.Run(command="make     install", title="Dockerfile:5: RUN make install")
    from_tools, from_image, env, old_env, run, add, cmd = last.steps
    assert (from_tools.stage, from_tools.owner, from_tools.mode) == (0, "app", 0o750)
    assert (from_image.stage, words.expand(from_image.sources[0], {})) == (1, "/bin/a b")
    assert (env.values, old_env.values) == ({"A": '"x y"', "B": "$A"}, {"OLD": "the rest"})
    assert (run.command, add.unpack, cmd.command) == ("cat <<-END >file\n# kept\nEND", True, ())
    assert sources == ["src/*.py"]
    assert [each.partition(" is")[0] for each in warnings] == ["Dockerfile:18: VOLUME", "Dockerfile has no ARG SPARE."]
    assert len(read(SAMPLE, target="TOOLS").stages) == 1


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", "\r"),
        f"\ufeff{SAMPLE}",
        SAMPLE.strip(),
        SAMPLE.replace("\\\n", "\\ \t\n"),
    ],
)
def test_it_reads_the_same_however_it_was_saved(saved):
    assert read(saved) == read(SAMPLE)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("RUN --mount=type=cache,target=/x make", "RUN --mount is not supported"),
        ("ADD https://example.com/x /x", "from a URL"),
        ("COPPY a b", 'Did you mean "COPY"'),
        ("COPY a", "a source and a destination"),
        ("COPY --from=0 a b", "no earlier stage"),
        ("COPY --chmod=u+x a b", "octal"),
        ("ENV A='x", "not closed"),
        ("ENV A=${B#x}", "not supported"),
        ("ENV A", "NAME=VALUE"),
        ("RUN <<END", "no last line"),
        ("FROM scratch", "not supported"),
        ("ONBUILD RUN x", "not supported"),
        ("RUN caf\udce9", "not UTF-8"),
    ],
)
def test_what_is_not_supported_is_refused_by_its_line(line, said):
    with pytest.raises(Invalid, match=f"^Dockerfile:3: .*{said}"):
        read(f"FROM host\n\n{line}\n".encode(errors="surrogateescape"))


def test_no_damage_to_a_dockerfile_gives_anything_but_a_refusal():
    rng, refused = random.Random(1), 0
    for _ in range(1000):
        at = rng.randrange(len(SAMPLE))
        try:
            read(SAMPLE[:at] + rng.choice([*"\"'\\${}[]=\n \0<-", "", "${"]) + SAMPLE[at + rng.randrange(12) :])
        except Invalid:
            refused += 1
    assert 100 < refused < 900


def test_words_expand_as_the_shell_expands_them():
    rng, variables = random.Random(2), {"A": "one", "EMPTY": ""}
    plain = ["x", "/", "$A", "${A}", "${EMPTY:-d}", "${EMPTY-d}", "${NONE-$A}", "${A:+p}", "${NONE+p}", "\\$", "\\\\"]

    def part():
        inner = "".join(rng.choices(plain, k=3))
        return rng.choice([inner, f'"{inner} \\q\\""', f"'{inner} '"])

    written = ["".join(part() for _ in range(3)) for _ in range(300)]
    script = "".join(f"v={word}; printf '%s\\n' \"$v\"\n" for word in written)
    by_shell = subprocess.run(["/bin/sh"], input=script, env=variables, capture_output=True, text=True, check=True)
    assert [words.expand(word, variables) for word in written] == by_shell.stdout.splitlines()
    assert words.split(" ".join(written)) == written
    assert all(words.expand(words.literal(word), variables) == word for word in written)


@pytest.mark.parametrize(
    ("sources", "ignore", "sent"),
    [
        (["."], "", "a.md docs docs/b.md docs/keep.md link out src src/c.py src/deep src/deep/d.pyc"),
        (["."], "*.md\r\n# src\n**/*.pyc\n/link\nout", "docs docs/b.md docs/keep.md src src/c.py src/deep"),
        (["."], "*\n!docs/keep.md\n!src\nsrc/deep/", "docs/keep.md src src/c.py"),
        (["*/*.md", "../src/deep"], "", "docs/b.md docs/keep.md src/deep src/deep/d.pyc"),
        (["link", "out"], "", "link link/c.py link/deep link/deep/d.pyc out"),
    ],
)
def test_only_what_may_be_copied_and_is_not_ignored_is_sent(tmp_path, sources, ignore, sent):
    for name in ("a.md", "docs/b.md", "docs/keep.md", "src/c.py", "src/deep/d.pyc"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "link").symlink_to("src")
    (tmp_path / "out").symlink_to("/etc")
    assert [name for name, _ in files_for(tmp_path, sources, Ignored(ignore))] == sent.split()
