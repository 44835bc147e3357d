"""One tenant's private image, which its node has, and another tenant who knows its digest."""

import pytest

from berth.model.errors import BerthError
from tests.contract.conftest import layout  # noqa: F401
from tests.contract.test_containers import registry  # noqa: F401
from tests.e2e.harness.manifests import document
from tests.e2e.harness.waiting import eventually

pytestmark = [pytest.mark.gvisor, pytest.mark.slow]


async def test_neither_a_template_nor_a_build_gets_it_and_its_owner_needs_no_registry(
    layout,  # noqa: F811
    registry,  # noqa: F811
    cluster,
    tmp_path,
):
    tag, credential, stop_registry = registry
    cluster.up()
    image, owner = tag.replace(":v1", f"@{layout.digest}"), cluster.client
    other = cluster.client_with(cluster.token("editor", "other"))
    task = {"image": image, "passive": True}
    secret = document("Secret", "login", {"data": credential})
    owner.apply([secret, document("ActorTemplate", "app", {"task": task | {"registrySecret": "login"}})])
    box = owner.actors.create("box", template="app")
    assert box.read_text("/srv/index.html") == "first"
    eventually(lambda: cluster.status("node", "n1")["warm"]["instances"])

    other.apply([document("ActorTemplate", "app", {"task": task, "recovery": {"maxFailures": 1}}, namespace="other")])
    with pytest.raises(BerthError, match=r"unauthorized|authentication"):
        other.wait("template", "app", "Ready", namespace="other")
    (context := tmp_path / "context").mkdir()
    (context / "Dockerfile").write_text(f"FROM {image}\nRUN cat /srv/index.html\n")
    with pytest.raises(BerthError, match=r"unauthorized|authentication"):
        other.build("taken", context, namespace="other")

    await stop_registry()
    box.suspend()
    cluster.node.terminate()
    cluster.node.start()
    for each in (cluster.client.actors.named("box"), cluster.client.actors.create("new", template="app")):
        assert each.read_text("/srv/index.html") == "first"
