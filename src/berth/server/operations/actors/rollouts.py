"""Moving a template's actors to its newest revision, and back."""

from berth.core.state.cluster import Cluster
from berth.kinds.actor.rollout_requests import RolloutAsked, RolloutPlan
from berth.model.names import Key, Kind
from berth.server.auth.grants import Grant
from berth.server.operations.base import Context, writes


@writes(Kind.ACTOR_TEMPLATE)
async def restart_template(
    context: Context, grant: Grant, key: Key, *, wipe: bool = False, dry_run: bool = False
) -> RolloutPlan:
    """Move its actors to its newest revision, and say what they lose. Those with no volume move only with `wipe`."""
    return await _roll_out(context, grant, RolloutAsked(key, wipe=wipe, by=grant.who), dry_run)


@writes(Kind.ACTOR_TEMPLATE)
async def undo_template(
    context: Context, grant: Grant, key: Key, *, wipe: bool = False, dry_run: bool = False
) -> RolloutPlan:
    """Make its earlier revision the current one, and move back the actors that have left that."""
    return await _roll_out(context, grant, RolloutAsked(key, undo=True, wipe=wipe, by=grant.who), dry_run)


async def _roll_out(context: Context, grant: Grant, event: RolloutAsked, dry_run: bool) -> RolloutPlan:
    plans = []

    def review(cluster: Cluster) -> None:
        grant.require_powers(event.manifest(cluster))
        plans.append(event.plan(cluster))

    if dry_run:
        await context.control.read([event.key], review)
    else:
        await context.control.submit(event, review)
        await context.control.committed()
    return plans[0]
