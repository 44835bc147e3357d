"""Values of `--database` that could be misread so as to show a password."""

import subprocess
import sys

import pytest

from berth.model.errors import Invalid
from berth.store.database import describe


@pytest.mark.parametrize(
    "given",
    [
        "postgresql://me:a@hunter2?b@localhost/db",
        "postgresql://localhost:5432/db?password=a@hunter2",
        "postgresql://me:hunter2,x/y@a/db",
        "host=localhost password=hunter2",
    ],
)
def test_what_would_be_taken_for_a_host_or_a_file_is_refused(given):
    with pytest.raises(Invalid, match="percent-encoded") as refusal:
        describe(given)
    assert "hunter2" not in str(refusal.value)


def test_an_at_sign_in_the_query_is_taken_where_it_cannot_be_misread():
    assert describe("postgresql://me@localhost/db?password=a@hunter2") == "postgresql://me@localhost/db"


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("postgresql://me:hunter2@a:5433,b/db", "postgresql://me@a,b/db"),
        ("postgresql://me@/db?host=a,b&port=1,2&password=hunter2", "postgresql://me@a,b/db"),
        ("postgresql://me:hunter2,x@a/db", "postgresql://me@a/db"),
    ],
)
def test_several_hosts_are_named_without_the_password(given, shown):
    assert describe(given) == shown


@pytest.mark.parametrize("flag", [["--database", "{}"], ["--database={}"]])
def test_a_password_leaves_the_command_line(flag):
    url = "postgresql://me:hunter2@localhost/db"
    program = (
        "import os, sys; from berth.cli.commands.cluster.database_url import conceal\n"
        "conceal(url := os.environ.get('BERTH_DATABASE') or sys.argv[-2].removeprefix('--database='))\n"
        "print(url, open('/proc/self/cmdline').read().count('hunter' + '2'), sys.argv[1:], os.getenv('BERTH_DATABASE'))"
    )
    arguments = ["server", *(each.format(url) for each in flag), "--port=0"]
    shown = subprocess.check_output([sys.executable, "-c", program, *arguments], text=True)
    assert shown == f"{url} 0 ['server', '--port=0'] None\n"
