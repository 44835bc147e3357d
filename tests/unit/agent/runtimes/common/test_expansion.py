from hypothesis import given, settings
from hypothesis import strategies as st

from berth.agent.runtimes.common.tasks import expand

PIECES = st.lists(st.sampled_from(["$", "(", ")", "A", "B", "$(A)", " ", "\\1"])).map("".join)


def test_the_shells_own_dollars_are_left_for_the_shell():
    script = "echo $$ $A ${A} $(date) $((1 + 2)) $(A"
    assert expand([script], {"A": "x"}) == [script]


@settings(derandomize=True)
@given(value=PIECES)
def test_a_value_is_inserted_as_it_is_and_never_expanded_again(value):
    assert expand(["<$(A)>", "$$(A)"], {"A": value, "B": "no"}) == [f"<{value}>", "$(A)"]


@settings(derandomize=True)
@given(word=PIECES.filter(lambda word: "$$" not in word))
def test_with_no_known_variable_nothing_changes(word):
    assert expand([word], {}) == [word]
