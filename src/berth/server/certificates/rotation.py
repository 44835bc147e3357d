"""Refuses a change to a Secret that a Route could not use.

Routers would keep the last certificate, and so nothing would show until that had expired.
"""

import asyncio
from collections.abc import Iterator, Sequence

from berth.core.policy.base import Proposal
from berth.core.state.cluster import Cluster
from berth.kinds.route.spec import Route
from berth.model.errors import Invalid
from berth.model.names import Kind
from berth.model.spec.cluster_objects import Secret
from berth.model.spec.manifests import Manifest
from berth.server.auth.keyring import Keyring
from berth.server.certificates import pairs


async def refuse_unusable(cluster: Cluster, keyring: Keyring, manifests: Sequence[Manifest]) -> None:
    if not any(isinstance(each, Secret) for each in manifests):
        return
    proposal = Proposal(cluster, manifests)
    for secret, route in list(_rotations(proposal)):
        data = {name: keyring.decrypt(secret.key.namespace, value) for name, value in _pair_in(secret).items()}
        try:
            await asyncio.to_thread(pairs.from_secret, data, route.spec.host)
        except Invalid as error:
            words = f"{route.key} uses it, and it {error.message} Nothing was changed."
            proposal.refuse(secret.key, ("spec", "data"), words)


def _rotations(proposal: Proposal) -> Iterator[tuple[Secret, Route]]:
    for key, new in proposal.coming.items():
        if isinstance(new, Secret) and isinstance(old := proposal.old(key), Secret) and _pair_in(old) != _pair_in(new):
            users = (
                proposal.new(each) for each in proposal.cluster.dependents.referring_to(key) if each.kind is Kind.ROUTE
            )
            yield from ((new, user) for user in users if isinstance(user, Route) and user.secret == key)


def _pair_in(secret: Secret) -> dict[str, str]:
    return {name: value for name, value in secret.spec.data.items() if name in (pairs.CHAIN, pairs.KEY)}
