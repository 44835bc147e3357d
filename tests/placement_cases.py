"""Placements that Kueue's tests expect, read from a folder beside the repository."""

import json
from collections import Counter

import pytest

from tests.paths import SHARED

FILE = SHARED / "placement-cases.json"


def cases():
    if not FILE.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason="../shared/placement-cases.json is absent"))]
    return [pytest.param(case, id=case["id"]) for case in json.loads(FILE.read_text())]


def expected(case):
    """Members by domain, or None if the gang does not fit."""
    if not case["fits"]:
        return None
    return {tuple(domain["values"]): domain["count"] for domain in case["assignment"]["domains"]}


def by_domain(case, members):
    """Members by node, summed in the way of `expected`."""
    labels = {node["name"]: node["labels"] for node in case["nodes"]}
    levels = case["assignment"]["levels"] if case["fits"] else case["levels"]
    return Counter(tuple(labels[node][level] for level in levels) for node in Counter(members).elements())
