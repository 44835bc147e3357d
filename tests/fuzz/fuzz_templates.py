"""An Ankaios template renders within its budget, or is refused.

python -m tests.fuzz.fuzz_templates -max_total_time=600
"""

from contextlib import suppress

import atheris

from berth.model.errors import Invalid
from tests.fuzz.running import fuzz

with atheris.instrument_imports(include=["berth.formats.foreign.ankaios.templates", "dotpromptz_handlebars"]):
    from berth.formats.foreign.ankaios.templates import Budget, render

CHARS = 100_000
VALUES = {"a": "one\ntwo", "l": ["x", {"k": "1"}, ["y"]], "m": {"k": "v", "0": ""}}
PIECES = [
    *("{{", "}}", "{{{", "}}}", "{{{{raw}}}}", "{{{{/raw}}}}", "\\", "~", "!", "!--", "--", "#", "/", "^", ">", "&"),
    *(" ", "\n", "  ", "(", ")", "[", "]", ".", "../", '"', "'", "=", "@", " as |v i|", "0", "1.5", "a", "l", "m", "k"),
    *("this", "@root", "@index", "eq ", "gt ", "len ", "lookup ", "and ", "not ", "{{else}}", "{{else if a}}"),
    *("{{#each @root.l}}", "{{/each}}", "{{#if a}}", "{{/if}}", "{{#with m}}", "{{/with}}", "{{l.1.k}}", "{{this}}"),
    *('{{#*inline "p"}}', "{{/inline}}", "{{> p}}", "{{#> p}}", "{{/p}}", "{{> @partial-block}}", "{{> "),
    *("{{> indent content=a}}", "{{lookup ", "{{eq ", "{{#each "),
]
SEEDS = [
    ["{{#each @root.l}}", "{{#if a}}", "{{this}}", "{{else}}", "{{", "@index", "}}", "{{/if}}", "{{/each}}"],
    ['{{#*inline "p"}}', "\n", "  ", "{{> indent content=a}}", "\n", "{{/inline}}", "{{#> p}}", "{{/p}}", "{{> p}}"],
    ["{{eq ", "(", "lookup ", "l", " ", "0", ")", " ", "m", ".", "0", "}}", "{{l.1.k}}"],
]


def check(data):
    """Most bytes stand for a piece of Handlebars."""
    template = "".join(PIECES[byte % len(PIECES)] if byte < 224 else chr(byte) for byte in data)
    with suppress(Invalid):
        assert len(render(template, VALUES, Budget(steps=500, chars=CHARS))) <= CHARS


if __name__ == "__main__":
    fuzz(check, [bytes(map(PIECES.index, seed)) for seed in SEEDS])
