import pytest

from berth.model.api.access import Role
from berth.model.errors import Conflict
from berth.model.names import Key, Kind
from berth.server.auth.grants import Grant
from berth.server.operations import workloads
from berth.server.operations.objects import changes
from tests.e2e.harness.manifests import document

ADMIN = Grant(id="1", digest="", role=Role.ADMIN, created_at=0)
WEB = Key.of(Kind.SERVICE, "web")


async def test_an_undo_after_a_change_of_a_config_does_not_bring_back_an_older_spec(rig):
    async def apply(program, page):
        task = {"command": [program], "env": {"PAGE": {"config": "site", "key": "page"}}}
        documents = [document("Config", "site", {"data": {"page": page}}), document("Service", "web", {"task": task})]
        await changes.apply(rig.context, ADMIN, documents)

    await apply("old", "one")
    await apply("new", "one")
    await apply("new", "two")

    with pytest.raises(Conflict, match="was to a Config or a Secret"):
        await workloads.undo(rig.context, ADMIN, WEB)
    assert (await workloads.undo(rig.context, ADMIN, WEB, generation=1)).spec.task.command == ("old",)
