"""The SAMPLE clause, which lets `threshold` of every `factor` events through."""

import json
import random
from typing import Annotated, Literal

import msgspec
from lark import Token
from xxhash import xxh3_64_intdigest

from berth.stream.mql.conditions import Test
from berth.stream.mql.operands import as_text
from berth.stream.mql.syntax import BadQuery

_FORM = 'Write {"strategy": "RANDOM", "threshold": 100, "factor": 10000}, or "STICKY" with "keys": ["user"].'


class _Sample(msgspec.Struct, forbid_unknown_fields=True):
    strategy: Literal["RANDOM", "STICKY"]
    threshold: Annotated[int, msgspec.Meta(ge=0, le=2**53)]
    factor: Annotated[int, msgspec.Meta(ge=1, le=2**53)] = 10_000
    keys: Annotated[list[str], msgspec.Meta(max_length=16)] = []
    salt: int | str = 0


def sampler(token: Token, text: str) -> Test:
    sample = _read(token, text)
    if sample.strategy == "RANDOM":
        draw, share = random.Random().random, sample.threshold / sample.factor
        return lambda _: draw() < share
    salt = xxh3_64_intdigest(str(sample.salt).encode(errors="replace"))

    def sticks(event: object) -> bool:
        """The hash is the same in every process, so all workers choose the same values."""
        values = "".join(as_text(event.get(key)) or "" for key in sample.keys) if isinstance(event, dict) else ""
        drawn = xxh3_64_intdigest(values.encode(errors="replace"), salt) % sample.factor
        return bool(values) and drawn < sample.threshold

    return sticks


def _read(token: Token, text: str) -> _Sample:
    start = token.start_pos or 0
    try:
        # As in Mantis, single quotes will do.
        sample = msgspec.convert(json.loads(token if '"' in token else token.replace("'", '"')), _Sample)
    except json.JSONDecodeError as error:
        raise BadQuery(f"The sample is not JSON. {_FORM}", text, start + error.pos) from None
    except (ValueError, RecursionError) as error:
        raise BadQuery(f"The sample is refused: {str(error)[:120]}. {_FORM}", text, start) from None
    if sample.strategy == "STICKY" and not sample.keys:
        raise BadQuery(f"A sticky sample needs the keys to stick to. {_FORM}", text, start)
    return sample
