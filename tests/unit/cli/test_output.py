"""Users' text cannot steer the terminal, in whatever form it is printed."""

import json
import random
import sys

import pytest
import yaml

from berth.cli.render.output import Table, echo, echo_lines, print_data, print_log

AWKWARD = "a é\t\n\r\0\a\b\x1b\x7f\x85\x9b\u200b\u202e\u2028\u2066\ufeff\U000e0001:#'\"\\"


def test_no_control_character_is_printed_and_data_reads_back_whole(capsys):
    chance = random.Random(0)
    for _ in range(300):
        text = "".join(chance.choices(AWKWARD, k=chance.randint(1, 6)))
        echo(text)
        echo_lines(text)
        Table(["A", "B"]).print([[text, [text, text]]])
        shown = capsys.readouterr().out
        for form, read in (("json", json.loads), ("yaml", yaml.safe_load)):
            print_data({text: [text]}, form)
            printed = capsys.readouterr().out
            assert read(printed) == {text: [text]}
            shown += printed
        assert shown.replace("\n", "").isprintable(), ascii(text)


@pytest.mark.parametrize("terminal", [False, True])
def test_a_log_is_text_on_a_terminal_and_its_very_bytes_elsewhere(capsysbinary, monkeypatch, terminal):
    chunks = [b"\x1b[1;31mred\x1b[0m\tcaf\xc3", b"\xa9\r\n\x1b", b"]0;title\x07\xc2\x9b\xff\n"]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    print_log(chunks)
    text = "red\tcafé\r\n\\x1b]0;title\\x07\\x9b\\xff\n".encode()
    assert capsysbinary.readouterr().out == (text if terminal else b"".join(chunks))
