"""Operations called with no HTTP, as another protocol's adapter calls them."""

from inspect import isasyncgen, signature

import pytest

from berth.model.api.access import Role
from berth.model.errors import Forbidden, Invalid, NotFound
from berth.model.link.messages import PROTOCOL
from berth.model.names import Key, Kind
from berth.server.api.routes import ROUTES
from berth.server.auth.grants import Grant
from berth.server.operations import workloads
from berth.server.operations.base import OPERATIONS
from berth.server.operations.cluster import nodes
from berth.server.operations.objects import changes, reading, waits, watches
from tests.unit.server.rig import job

# Written out, so that a change to an operation's decorator does not change what is expected of it.
NEEDS = {
    Role.VIEWER: "get list_objects describe why wait watch logs search actions versions stream_versions discover "
    "get_build get_usage stream_token "
    "status events get_needs overview occupancy node_tasks check session create_sign_in_code actor_usage",
    Role.EDITOR: "apply delete suspend resume fork name_snapshot delete_snapshot rollback keep_awake actor_token "
    "start_command list_commands command_output wait_for_command feed_command signal_command resize_terminal "
    "read_file read_range write_file remove_file list_folder read_archive write_archive "
    "move_file describe_file make_folder create_watch read_watch remove_watch "
    "run_code follow_execution interrupt_execution list_contexts create_context restart_context remove_context "
    "set_outbound create_build upload_files start_build cancel_build save_actor "
    "find_source list_volume_folder read_volume_file write_volume_file "
    "make_volume_folder change_volume_entry read_volume_archive write_volume_archive remove_volume_file recover "
    "service_token set_outbound pause set_deadline set_alarm cancel_alarm "
    "restart_template undo_template restart_service restart_stream "
    "scale undo scale_stage resubmit undo_stream suspend_job resume_job",
    Role.ADMIN: "cordon uncordon drain stop_queue get_backup survey_restore confirm_restore "
    "create_token list_tokens revoke_token reinstate_tokens",
    Role.METRICS: "metrics",
    Role.AGENT: "own_alarms set_own_alarm cancel_own_alarm "
    "join link renew_certificate certify_router "
    "join_tunnel find_packs put_snapshot get_snapshot report_cache offer_disks",
}
ROLE_OF = {name: role for role, names in NEEDS.items() for name in names.split()}
FOR_ANY_NAMESPACE = {"status", "occupancy", "session", "create_sign_in_code", "list_tokens", "revoke_token"}
TESTED_WITH_A_SERVER = {"apply", "stop_queue", "create_token"}
JOB = Key.of(Kind.JOB, "j")


def grant(role, **fields):
    return Grant(id="1", digest="", role=role, created_at=0, **fields)


def operations(condition):
    chosen = [each for each in OPERATIONS if condition(each.__name__)]
    return pytest.mark.parametrize("operation", chosen, ids=lambda each: each.__name__)


async def call(operation, context, caller):
    """On an object of the default namespace. The arguments that no check looks at are None."""
    known = {"key": Key.of(OPERATIONS[operation].kind or Kind.JOB, "x"), "kind": Kind.JOB, "node": "n"}
    _, _, *parameters = signature(operation).parameters.values()
    required = [each for each in parameters if each.default is each.empty]
    options = {each.name: {"protocol": PROTOCOL}.get(each.name) for each in required if each.kind is each.KEYWORD_ONLY}
    result = operation(
        context, caller, *(known.get(each.name) for each in required if each.name not in options), **options
    )
    await (anext(result) if isasyncgen(result) else result)


class Unreachable:
    """A context in which nothing works, so that a refusal is known to come before any effect."""

    control = None


def test_every_operation_has_a_route_and_an_expected_role():
    assert {route.operation for route in ROUTES} == OPERATIONS.keys()
    assert sorted(each.__name__ for each in OPERATIONS) == sorted(ROLE_OF)


@operations(lambda name: True)
async def test_a_role_that_is_too_low_is_refused(operation):
    needed = ROLE_OF[operation.__name__]
    for role in [role for role in Role if not role.covers(needed)]:
        with pytest.raises(Forbidden, match=f"needs the role {needed}"):
            await call(operation, Unreachable, grant(role, node="n"))


@operations(lambda name: name not in FOR_ANY_NAMESPACE | TESTED_WITH_A_SERVER)
async def test_the_admin_of_another_namespace_is_refused(operation):
    with pytest.raises(Forbidden, match=r"for the namespace|a node's own credential"):
        await call(operation, Unreachable, grant(Role.ADMIN, namespace="other"))


@operations(lambda name: ROLE_OF[name] is Role.AGENT and name != "join")
async def test_a_join_token_is_not_a_nodes_credential(operation):
    with pytest.raises(Forbidden, match="a node's own credential"):
        await call(operation, Unreachable, grant(Role.AGENT))


async def test_a_key_of_another_kind_does_not_lend_its_namespace_to_a_node():
    with pytest.raises(Invalid, match="is no Node"):
        await nodes.cordon(Unreachable, grant(Role.ADMIN, namespace="default"), JOB)


async def test_an_apply_takes_the_namespace_and_the_powers_that_it_uses(rig):
    context, queue = rig.context, {"apiVersion": "berth/v1", "kind": "Queue", "metadata": {"name": "q"}, "spec": {}}
    with pytest.raises(Forbidden, match="namespace"):
        await changes.apply(context, grant(Role.EDITOR, namespace="other"), [job()])
    await changes.apply(context, grant(Role.ADMIN), [job(runtime="process"), queue])
    with pytest.raises(Forbidden, match="--allow process"):
        await workloads.suspend_job(context, grant(Role.EDITOR), JOB)
    with pytest.raises(Forbidden, match="namespace"):
        await workloads.stop_queue(
            context, grant(Role.ADMIN, namespace="default"), Key.of(Kind.QUEUE, "q"), stop="hold"
        )


async def test_a_job_is_applied_watched_suspended_and_deleted(rig):
    context, editor = rig.context, grant(Role.EDITOR, namespace="default")
    watch = watches.watch(context, editor, Kind.JOB)

    await changes.apply(context, editor, [job()])
    while not (batch := await anext(watch)):
        pass
    await watch.aclose()
    assert [(change.type, change.object.metadata.name) for change in batch] == [("CHANGED", "j")]

    assert (await workloads.suspend_job(context, editor, JOB)).spec.suspend
    assert [each.metadata.name for each in (await reading.list_objects(context, editor, Kind.JOB)).items] == ["j"]

    await changes.delete(context, editor, JOB)
    assert await waits.wait(context, editor, JOB, goal="deleted") is None
    with pytest.raises(NotFound):
        await reading.get(context, editor, JOB)
