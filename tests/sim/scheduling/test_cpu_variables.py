"""What a task is told of its CPUs, on a node with more cores than a test's own machine need have."""

from berth.agent.runtimes.common.cpu_assignment import CpuAssigner
from berth.model.api.status import State


def test_each_member_of_a_gang_is_told_exactly_the_cores_that_it_holds(berth, node):
    berth.cpu_pools(exclusive="0-3")

    gang = berth.pinned("gang", exclusive=2, spec={"count": 2}).becomes(State.RUNNING)

    told = {attempt: CpuAssigner().variables(process.launch) for attempt, process in node.host.processes.items()}
    assert {attempt: its["EXCLUSIVE_CPUS"] for attempt, its in told.items()} == {
        instance.attempt: instance.exclusive_cpus for instance in gang.status.instances
    }
    assert sorted(its["EXCLUSIVE_CPUS"] for its in told.values()) == ["0-1", "2-3"]
