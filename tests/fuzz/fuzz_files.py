"""Any file is read or is refused as `Invalid`, and the conversion of one that can be applied gives the same objects.

python -m tests.fuzz.fuzz_files -max_total_time=600
"""

import json
import random
import re

import atheris

from tests.fuzz.running import fuzz

with atheris.instrument_imports(include=["berth.formats.foreign"]):
    from berth.formats.foreign import read_data
    from berth.formats.foreign.context import ReadContext
    from berth.formats.foreign.converting import convert
    from berth.model.errors import Invalid
    from tests.unit.formats.foreign.samples import OWN_SAMPLES

    SEEDS = [path.read_bytes() for path in OWN_SAMPLES]
    for seed in SEEDS:  # Readers are imported on demand, and must be here to be instrumented.
        read_data("seed", seed, ReadContext())

VALUE = re.compile(rb'(?<=: )(?:"[^"\n]*"|[^\s,{\[][^,}\n]*)|\[[^\[\]\n]*\]|\{[^{}\n]*\}')
ODD_VALUES = b'null [] {} "" -1 0 1e99 0.0001 true [[]] [{}] [null] {"a":null} "a/b" "${A}" "{{a}}" "\\u0000"'.split()


def mutate(data, max_size, seed):
    """Most changes to bytes only break the syntax, so most of these swap one value for another."""
    chance = random.Random(seed)
    if chance.random() < 0.25 or not (values := list(VALUE.finditer(data))):
        return atheris.Mutate(data, max_size)
    old = chance.choice(values)
    new = chance.choice([*ODD_VALUES, chance.choice(values)[0]])
    return (data[: old.start()] + new + data[old.end() :])[:max_size]


def check(data):
    try:
        bundle = read_data("file", data, ReadContext())
        converted = convert(bundle, None)
    except Invalid:
        return
    text = json.dumps(converted).encode()
    if not any(source.incomplete for source in bundle.sources):
        assert read_data("converted", text, ReadContext()).manifests() == bundle.manifests()


if __name__ == "__main__":
    fuzz(check, SEEDS, custom_mutator=mutate)
