"""One tenant does its worst within its token's rights, and another's wakes and commands go on succeeding."""

import pytest

from benchmarks.harness import noisy

pytestmark = pytest.mark.gvisor


@pytest.mark.parametrize(("scale", "rounds"), [(1, 2), pytest.param(4, 10, marks=pytest.mark.slow)])
def test_a_quiet_tenant_is_served_beside_one_that_does_its_worst(cluster, scale, rounds):
    node = cluster.up("--capacity", "memory=1536Mi")
    (counter,) = cluster.actors("gvisor", "counter")
    box = cluster.client_with(cluster.token("editor", "quiet")).actors.create("box", namespace="quiet")
    bystander = box.start("exec sleep 200")
    counter.count()

    with noisy.doing_its_worst(
        cluster.api_url, node.router_url, cluster.token("editor", noisy.NAMESPACE), scale
    ) as done:
        for number in range(rounds):
            counter.suspend()
            assert counter.count() == number + 2
            box.suspend()
            assert box.exec("echo >>/tmp/rounds; wc -l </tmp/rounds", check=True).stdout.strip() == str(number + 1)

    assert done, "it had run out of time"
    assert [each.running for each in box.commands() if each.id == bystander.id] == [True]
    cluster.client.delete("job", "chatter", namespace=noisy.NAMESPACE)
    for name in ("spin", "fork", "memory", "disk", *(f"a{number}" for number in range(2 * scale))):
        cluster.client.delete("actor", name, namespace=noisy.NAMESPACE)
