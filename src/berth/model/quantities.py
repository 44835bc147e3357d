"""Quantities (`500m`, `64Mi`) and durations (`1m30s`): specs keep the user's text, and this reads it."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache

from berth.model.errors import Invalid

CPU = "cpu"
MEMORY = "memory"
TASKS = "tasks"
NVIDIA_GPU = "nvidia.com/gpu"
CPU_POOL = "cpupool/"
"""With a pool's name after it, the resource as which that pool is claimed and given quota."""
NEVER = "never"
DEFAULT_TASKS = 1000

Amounts = dict[str, int]
"""Resources as whole numbers: thousandths of a CPU, bytes of memory, units of anything else."""

MAX_AMOUNT = 2**63 - 1
MAX_DURATION_S = 10 * 365 * 86400

_BINARY = {f"{prefix}i": 1024**power for power, prefix in enumerate("KMGTPE", 1)}
_DECIMAL = {prefix: 1000**power for power, prefix in enumerate("kMGTPE", 1)}
_SCALES: dict[str, int | Fraction] = {"": 1, "m": Fraction(1, 1000), "K": 1000, **_DECIMAL, **_BINARY}
_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_QUANTITY = re.compile(rf"\+?({_NUMBER}(?:[eE][+-]?[0-9]{{1,2}})?) ?([A-Za-z]{{0,2}})")

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_DURATION_PART = re.compile(rf"({_NUMBER}) ?(ms|[dhms]) ?")


@lru_cache(maxsize=1024)
def amount(resource: str, text: str) -> int:
    """How much of a resource a quantity stands for, rounded up."""
    match = _QUANTITY.fullmatch(text)
    if not match or match[2] not in _SCALES:
        raise Invalid(f'"{text[:80]}" is not a quantity. {_quantity_hint(resource, text)}')
    value = Fraction(match[1]) * _SCALES[match[2]]
    if resource == MEMORY and match[2] == "m":
        raise Invalid(f'"{text}" means thousandths of a byte. Write {match[1]}M or {match[1]}Mi.')
    if resource != MEMORY and not is_cpu(resource) and value.denominator != 1:
        raise Invalid(f'"{text}" is not a whole number, and {resource} comes in whole units.')
    whole = math.ceil(value * 1000 if is_cpu(resource) else value)
    if whole > MAX_AMOUNT:
        raise Invalid(f'"{text}" is too large a quantity.')
    return whole


def is_cpu(resource: str) -> bool:
    return resource == CPU or resource.startswith(CPU_POOL)


def is_gpu(resource: str) -> bool:
    return resource.rpartition("/")[2] == "gpu" and not is_cpu(resource)


def amounts(resources: Mapping[str, str]) -> Amounts:
    return {resource: amount(resource, text) for resource, text in resources.items()}


def _quantity_hint(resource: str, text: str) -> str:
    if near := re.match(r"([0-9.]{1,20}) ?([kmgtpe])", text, re.IGNORECASE) if resource == MEMORY else None:
        return f"Write {near[1]}{near[2].upper()} or {near[1]}{near[2].upper()}i."
    if is_cpu(resource):
        return "Write 2, 0.5 or 500m."
    return "Write 64Mi or 4G." if resource == MEMORY else "Write a whole number."


def show_amount(resource: str, value: int) -> str:
    """The shortest quantity that reads back as exactly `value`."""
    if is_cpu(resource):
        return f"{value}m" if value % 1000 else str(value // 1000)
    if resource == MEMORY and value:
        for suffix, scale in sorted((_BINARY | _DECIMAL).items(), key=lambda unit: -unit[1]):
            if value % scale == 0:
                return f"{value // scale}{suffix}"
    return str(value)


def show_amounts(values: Mapping[str, int]) -> dict[str, str]:
    return {resource: show_amount(resource, value) for resource, value in sorted(values.items())}


@lru_cache(maxsize=1024)
def seconds(text: str) -> float:
    """A duration's length. A bare number counts seconds."""
    if re.fullmatch(_NUMBER, text):
        total = float(text)
    elif 0 < len(text) <= 80 and not _DURATION_PART.sub("", text):
        total = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))
    else:
        raise Invalid(f'"{text[:80]}" is not a duration. Write 500ms, 10s, 5m or 1h30m.')
    if total > MAX_DURATION_S:
        raise Invalid(f'"{text}" is longer than ten years.')
    return total


def seconds_or_never(text: str) -> float | None:
    return None if text == NEVER else seconds(text)


def show_seconds(value: float) -> str:
    """A length of time as people say it, in its two largest units."""
    if value < 1:
        return f"{max(value, 0) * 1000:.0f}ms"
    rest = round(value)
    parts: list[str] = []
    for unit in "dhms":
        count, rest = divmod(rest, int(_SECONDS[unit]))
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])
