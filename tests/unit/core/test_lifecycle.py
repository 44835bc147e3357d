from pathlib import Path

from berth.core.lifecycle import SETTLED, TRANSITIONS, Cause
from berth.model.attempts import Phase

ARCHITECTURE = Path(__file__).parents[3] / "docs" / "architecture.md"


def test_every_live_phase_has_a_way_out_that_needs_no_node():
    for phase in set(Phase) - SETTLED:
        assert TRANSITIONS[phase][Cause.NODE_LOST] is Phase.LOST
        assert phase is Phase.RUNNING or TRANSITIONS[phase][Cause.EXPIRED] is not phase


def test_only_a_failed_checkpoint_and_a_returning_node_lead_back():
    order = list(Phase).index
    backward = {(was, now) for was, exits in TRANSITIONS.items() for now in exits.values() if order(now) <= order(was)}

    assert backward == {(Phase.CHECKPOINTING, Phase.RUNNING), (Phase.LOST, Phase.STARTING), (Phase.LOST, Phase.RUNNING)}


def diagram():
    lines = ["stateDiagram-v2"]
    for was, exits in TRANSITIONS.items():
        for now in dict.fromkeys(exits.values()):
            causes = ", ".join(cause.name.lower().replace("_", " ") for cause in exits if exits[cause] is now)
            lines.append(f"    {was} --> {now}: {causes}")
    return "\n".join(lines)


def test_the_manual_draws_this_table():
    assert diagram() in ARCHITECTURE.read_text(), f"Put this in {ARCHITECTURE.name}:\n{diagram()}"
