import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.core.placement.topology import Miss, Request, assign
from berth.model.quantities import amounts
from tests import placement_cases

BLOCK, RACK = 1, 2


def hosts(**room):
    """`b1_r1_x=2` is a host x, in rack r1 of block b1, with room for two."""
    return {tuple(path.split("_")): {path.split("_")[-1]: members} for path, members in room.items()}


def placed(room, count, **request):
    result = assign(room, Request(count=count, **request))
    return result if isinstance(result, Miss) else "".join(result)


def test_required_takes_the_smallest_domain_that_holds_the_gang():
    room = hosts(b1_r1_a=5, b1_r2_b=2, b1_r2_c=1, b2_r1_d=2)
    assert placed(room, 3, depth=RACK, required=True) == "bbc"


def test_racks_of_one_name_in_two_blocks_are_two_racks_and_the_miss_names_the_larger():
    room = hosts(b1_r1_a=2, b2_r1_b=3)
    assert placed(room, 4, depth=RACK, required=True) == Miss(("b2", "r1"), 3)


def test_preferred_widens_one_level_at_a_time():
    room = hosts(b1_r1_a=2, b1_r2_b=2, b2_r1_c=3)
    assert placed(room, 3, depth=RACK) == "ccc"
    assert placed(room, 4, depth=RACK) == "aabb"
    assert placed(room, 8, depth=RACK) == Miss((), 7)


def test_the_remainder_goes_to_the_smallest_domain_that_holds_it():
    assert placed(hosts(a=2, b=1, c=4), 5, depth=1) == "bcccc"


def test_the_children_of_all_chosen_domains_are_pooled():
    room = hosts(b1_a=2, b1_b=1, b1_c=1, b2_d=3)
    assert placed(room, 5, depth=BLOCK) == "aaddd"


def test_unconstrained_takes_one_leaf_if_it_can_and_else_the_scraps():
    room = hosts(a=4, b=1, c=1, d=2, e=1)
    assert placed(room, 2) == "dd"
    assert placed(room, 6) == "abcdde"


def test_ties_go_to_the_smaller_path_as_text():
    assert placed(hosts(x2=1, x10=1), 1) == "x10"


def test_nodes_within_a_leaf_are_chosen_by_best_fit():
    assert placed({("r1",): {"a": 2, "b": 1, "c": 4}}, 5) == "bcccc"


def test_nodes_need_no_levels():
    assert placed({(): {"a": 3, "b": 2}}, 2) == "bb"


@pytest.mark.parametrize("room", [{}, {("r1",): {}}, hosts(a=0)])
def test_no_room_is_a_miss(room):
    assert placed(room, 1, depth=1, required=True) == Miss((), 0)


def test_room_that_holds_no_whole_slice_does_not_count():
    room = hosts(b1_r1_a=3, b1_r2_b=3, b2_r1_c=1)
    assert placed(room, 6, depth=BLOCK, required=True, slice_depth=RACK, slice_size=2) == Miss(("b1",), 4)


def test_of_domains_with_as_many_slices_the_tighter_is_taken():
    assert placed(hosts(b1_a=3, b1_b=2), 2, depth=BLOCK, slice_depth=2, slice_size=2) == "bb"


def test_inside_a_slice_the_smallest_children_fill_first():
    room = hosts(b1_r1_a=4, b1_r1_b=1)
    assert placed(room, 4, depth=BLOCK, slice_depth=RACK, slice_size=4) == "aaab"


def test_slices_alone_start_from_the_smallest_top_domain_that_holds_them():
    room = hosts(b1_a=2, b1_b=2, b2_c=6)
    assert placed(room, 4, slice_depth=2, slice_size=2) == "aabb"


def test_a_short_last_slice_stays_in_one_domain():
    assert placed(hosts(a=2, b=2, c=1), 3, slice_depth=1, slice_size=2) == "aab"


@pytest.mark.parametrize("case", placement_cases.cases())
def test_gangs_go_where_kueue_puts_them(case):
    levels, needs = case["levels"], amounts(case["requests"] | {"pods": "1"})
    room = {}
    for node in case["nodes"]:
        labels, has = node["labels"], amounts(node["allocatable"])
        if node["ready"] and labels.items() >= case["node_labels"].items() and labels.keys() >= set(levels):
            leaf = room.setdefault(tuple(labels[level] for level in levels), {})
            leaf[node["name"]] = min(has.get(name, 0) // amount for name, amount in needs.items() if amount)
    depth = levels.index(case["level"]) + 1 if case["level"] else None

    result = assign(room, Request(count=case["count"], depth=depth, required=case["mode"] == "required"))

    found = None if isinstance(result, Miss) else placement_cases.by_domain(case, result)
    assert found == placement_cases.expected(case)


@st.composite
def problems(draw):
    """Nodes as (name, path, room), and a request."""
    levels = draw(st.integers(1, 3))
    drawn = draw(st.lists(st.tuples(st.tuples(*[st.sampled_from("ab")] * levels), st.integers(0, 4)), max_size=5))
    depths = st.none() | st.integers(1, levels)
    depth, slice_depth = draw(depths), draw(depths)
    size = draw(st.integers(1, 3)) if slice_depth else 1
    request = Request(
        count=size * draw(st.integers(1, 6 // size)),
        depth=depth,
        required=bool(depth) and draw(st.booleans()),
        slice_depth=slice_depth,
        slice_size=size,
    )
    return [(f"n{index}", path, members) for index, (path, members) in enumerate(drawn)], request


def room_of(nodes):
    room = {}
    for name, path, members in nodes:
        room.setdefault(path, {})[name] = members
    return room


def spans(members, depth):
    return len({path[:depth] for _, path, _ in members})


def allowed(members, request):
    size = request.slice_size
    return (
        all(taken <= room for (_, _, room), taken in Counter(members).items())
        and (not request.required or spans(members, request.depth) == 1)
        and all(spans(members[at : at + size], request.slice_depth) == 1 for at in range(0, len(members), size))
    )


def every_placement(nodes, request):
    by_path = sorted(nodes, key=lambda node: node[1])
    return [each for each in itertools.combinations_with_replacement(by_path, request.count) if allowed(each, request)]


@settings(derandomize=True, deadline=None, max_examples=400)
@given(problems(), st.data())
def test_a_gang_is_placed_exactly_when_brute_force_can_place_it(problem, data):
    nodes, request = problem
    possible = every_placement(nodes, request)

    result = assign(room_of(nodes), request)

    assert result == assign(room_of(node for node in data.draw(st.permutations(nodes)) if node[2]), request)
    if not possible:
        assert isinstance(result, Miss)
        assert result.holds < request.count
        return
    by_name = {node[0]: node for node in nodes}
    members = tuple(by_name[name] for name in result)
    assert members in possible
    for depth in range(1, (request.depth or 0) + 1):
        assert (spans(members, depth) == 1) == any(spans(each, depth) == 1 for each in possible)
