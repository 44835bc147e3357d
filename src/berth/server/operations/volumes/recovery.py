"""Going on without data that is out of reach."""

from berth.kinds.volume.requests import RecoverAsked
from berth.model.api.status import Losses
from berth.model.names import Key
from berth.server.auth.grants import Grant
from berth.server.operations.base import Context, writes


@writes()
async def recover(context: Context, grant: Grant, key: Key, *, part: str = "", dry_run: bool = False) -> Losses:
    """Give up what a Volume, a workload or a node has that is out of reach. `part` narrows it, as `INDEX/KEY`."""
    event, losses = RecoverAsked(key, tuple(filter(None, part.lower().split("/"))), by=grant.who), list[str]()
    if dry_run:
        return Losses(items=await context.control.read(event.needs, event.losses))
    await context.control.submit(event, lambda cluster: losses.extend(event.losses(cluster)))
    await context.control.committed()
    return Losses(items=losses)
