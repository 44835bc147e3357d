"""`berth actor` from a shell: with pipes, with a real terminal, and with files."""

import os
import select
import signal
import subprocess
import termios

import pytest

from tests.e2e.harness.machine import BERTH, environment
from tests.e2e.harness.waiting import PATIENCE_S

pytestmark = [pytest.mark.gvisor, pytest.mark.shares_berth]


@pytest.fixture
def actor(berth):
    berth.cli("actor", "create", "box", "--lifetime", "1h", "--outbound", "deny")
    return lambda *words, **options: berth.cli("actor", *words, **options).stdout


class Terminal:
    """A command of Berth's, with a pseudo-terminal as its controlling one."""

    def __init__(self, berth, *words):
        self.keyboard, self.line = os.openpty()
        termios.tcsetwinsize(self.keyboard, (30, 100))
        self.settings = termios.tcgetattr(self.line)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.line)
        command = ["setsid", "--ctty", *BERTH, "actor", *words]
        self.process = subprocess.Popen(command, env=environment(**berth.node.env), **streams)
        self._screen = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)
        os.close(self.line)

    def type(self, keys, *, until):
        os.write(self.keyboard, keys.encode())
        while until.encode() not in self._screen:
            assert select.select([self.keyboard], [], [], PATIENCE_S)[0], self._screen
            self._screen += os.read(self.keyboard, 4096)
        self._screen = self._screen.partition(until.encode())[2]

    def end(self, keys):
        os.write(self.keyboard, keys.encode())
        code = self.process.wait(PATIENCE_S)
        assert termios.tcgetattr(self.line) == self.settings
        return code


def test_a_shell_in_a_terminal_follows_resizes_and_ctrl_c_and_outlasts_a_suspend(berth, actor):
    with Terminal(berth, "exec", "-it", "-e", "PS1=ready>", "box", "--", "sh") as terminal:
        terminal.type("", until="ready>")
        terminal.type("stty size\r", until="30 100")
        termios.tcsetwinsize(terminal.keyboard, (40, 120))
        terminal.type("until stty size | grep 120; do :; done\r", until="40 120")
        terminal.type("(echo $((6 * 7)); exec cat)\r", until="42")
        terminal.type("half a line", until="half a line")
        terminal.type("\x03", until="ready>")
        berth.client.suspend("box")
        terminal.type("echo $((7 * 8))\r", until="56")
        assert terminal.end("exit 5\r") == 5


@pytest.mark.slow
def test_a_terminal_in_the_background_is_attached_to_and_left(berth, actor):
    shell = actor("exec", "-dit", "-e", "PS1=ready>", "box", "--", "sh").strip()
    with Terminal(berth, "attach", "-i", "box", shell) as terminal:
        terminal.type("", until="ready>")
        terminal.type("echo $((6 * 7))\r", until="42")
        terminal.end("\x1d")
    assert shell in actor("ps", "box")
    actor("kill", "box", shell, "-s", "KILL")
    assert "42" in actor("attach", "box", shell, code=137)


def test_exec_is_a_part_of_a_pipeline_and_passes_on_ctrl_c(berth, actor):
    assert actor("exec", "-i", "box", "--", "sh", "-c", "tr a b; exit 9", stdin="aaa", code=9) == "bbb"
    process = berth.follow(
        "actor", "exec", "box", "--", "sh", "-c", "trap 'exit 7' INT; echo up; while :; do sleep 0.1; done"
    )
    assert process.stdout.readline() == "up\n"
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE_S) == 7


@pytest.mark.slow
def test_files_are_copied_in_between_and_out_of_snapshots_and_forks(actor, tmp_path):
    (tmp_path / "project/sub").mkdir(parents=True)
    (tmp_path / "project/sub/a").write_text("first")
    actor("cp", tmp_path / "project", "box:/tmp")
    actor("snapshot", "box", "first")
    actor("cp", "-", "box:/tmp/project/sub/a", stdin="second")
    actor("fork", "box", "twin")
    actor("rollback", "box", "first")
    actor("cp", "twin:/tmp/project/sub/a", "box:/tmp/project/b")
    actor("rm", "-r", "twin:/tmp/project")
    actor("cp", "box:/tmp/project", tmp_path / "out")
    assert [(tmp_path / "out" / name).read_text() for name in ("sub/a", "b")] == ["first", "second"]
    assert "project" not in actor("ls", "twin:/tmp")
    assert "first" in actor("snapshot", "box")
    actor("keep-awake", "box", "1m")
    assert len(actor("token", "box").strip()) > 20
