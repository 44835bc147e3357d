"""The trees of queues, and what each queue has used and may still use.

Everything is counted by pair of flavor and resource. A queue's *pool* is its nominal quota and what its children
lend. What a lending limit holds back is *kept*, and only usage beyond that is passed up to the parent.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum

from berth.core.records.attempts import Attempt
from berth.model.quantities import amount
from berth.model.spec.cluster_objects import QueueSpec

FlavorResource = tuple[str, str]
"""A flavor, empty for none, and a resource."""
Charges = Mapping[FlavorResource, int]


class When(IntEnum):
    NOW = 0
    LATER = 1
    """Once all that is stopping has stopped."""
    EMPTY = 2
    """With nothing running at all."""


class Account:
    def __init__(self, name: str, spec: QueueSpec | None) -> None:
        self.name, self.exists, self.spec = name, spec is not None, spec or QueueSpec()
        self.weight = float(self.spec.weight)
        self.parent: Account | None = None
        self.children: list[Account] = []
        self.tree = Tree()
        self.nominal: dict[FlavorResource, int] = {}
        self.borrowing_limit: dict[FlavorResource, int] = {}
        self._lending_limit: dict[FlavorResource, int] = {}
        self.listed: dict[str, frozenset[str]] = {}
        """The flavors that it may use, in order, and the resources of each."""
        for quota in self.spec.quota:
            flavor = (quota.flavor or "").lower()
            self.listed[flavor] = frozenset(quota.resources)
            for resource, limits in quota.resources.items():
                self.nominal[flavor, resource] = amount(resource, limits.nominal)
                if limits.borrowing_limit is not None:
                    self.borrowing_limit[flavor, resource] = amount(resource, limits.borrowing_limit)
                if limits.lending_limit is not None:
                    self._lending_limit[flavor, resource] = amount(resource, limits.lending_limit)
        self.pool: Counter[FlavorResource] = Counter()
        self.kept: dict[FlavorResource, int] = {}
        self.used: tuple[Counter[FlavorResource], ...] = tuple(Counter() for _ in When)
        self.holders: dict[str, Attempt] = {}
        """Its own attempts that are not stopping."""
        self.held_at: defaultdict[int, Counter[FlavorResource]] = defaultdict(Counter)
        """What they hold, by priority."""

    def lineage(self) -> Iterator["Account"]:
        account: Account | None = self
        while account:
            yield account
            account = account.parent

    def subtree(self) -> list["Account"]:
        """Parents before their children."""
        found = [self]
        for account in found:
            found += account.children
        return found

    @property
    def stopped_by(self) -> "Account | None":
        return next((each for each in self.lineage() if each.spec.stop != "none"), None)

    def total_pools(self) -> None:
        """Its children's must have been totalled."""
        self.pool = Counter(self.nominal)
        for child in self.children:
            self.pool.update({pair: total - child.kept.get(pair, 0) for pair, total in child.pool.items()})
        self.kept = {pair: max(0, self.pool[pair] - limit) for pair, limit in self._lending_limit.items()}

    def free(self, pair: FlavorResource, when: When) -> int:
        used = self.used[when][pair]
        if self.parent is None:
            return max(0, self.pool[pair] - used)
        kept, above = self.kept.get(pair, 0), self.parent.free(pair, when)
        if (limit := self.borrowing_limit.get(pair)) is not None:
            above = min(above, self.pool[pair] - max(used, kept) + limit)
        return max(0, kept - used) + max(0, above)

    def lacks(self, charges: Charges, when: When) -> FlavorResource | None:
        limited = self.tree.limited
        return next((pair for pair, n in charges.items() if pair[1] in limited and self.free(pair, when) < n), None)

    def borrows(self, extra: Charges, when: When) -> bool:
        """Whether it would be beyond its pool in any of these pairs, with this much more of each."""
        used, limited = self.used[when], self.tree.limited
        return any(pair[1] in limited and used[pair] + n > self.pool[pair] for pair, n in extra.items())

    def share(self, when: When, extra: Charges | None = None) -> float:
        """The greatest part that it borrows of any resource of its tree, over its weight."""
        used, borrowed = self.used[when] + Counter(extra), Counter[str]()
        for pair, total in used.items():
            borrowed[pair[1]] += max(0, total - self.pool[pair])
        totals = self.tree.totals
        dominant = max((n / totals[resource] for resource, n in borrowed.items() if totals[resource]), default=0)
        return dominant and (dominant / self.weight if self.weight else math.inf)

    def charge(self, charges: Charges, sign: int, *whens: When) -> None:
        for when in whens:
            for pair, charged in charges.items():
                change = sign * charged
                for account in self.lineage():
                    before, kept = account.used[when][pair], account.kept.get(pair, 0)
                    account.used[when][pair] = before + change
                    change = max(0, before + change - kept) - max(0, before - kept)


class Tree:
    def __init__(self) -> None:
        self.accounts: list[Account] = []
        self.limited: set[str] = set()
        """The resources that any of its queues lists. The rest are counted, but never short."""
        self.totals: Counter[str] = Counter()
        self.reclaimers: set[str] = set()
        """Workloads that have evicted from other queues since anything here last completed or was stopped, by uid."""
        self.barred: set[str] = set()
        """Those of them that were then evicted themselves. They may not reclaim again, so no loop can form."""


class Ledger:
    """It is rebuilt whenever a queue changes, from the specs and the attempts, and so cannot drift from either."""

    def __init__(self, specs: Mapping[str, QueueSpec]) -> None:
        self.accounts = {name: Account(name, spec) for name, spec in specs.items()}
        self.dirty: dict[Tree, None] = {}
        """The trees in which something that waits might now fit."""
        for account in list(self.accounts.values()):
            if parent := (account.spec.parent or "").lower():
                account.parent = self.accounts.setdefault(parent, Account(parent, None))
                account.parent.children.append(account)
        for root in [account for account in self.accounts.values() if account.parent is None]:
            self._build_tree(root)

    def _build_tree(self, root: Account) -> None:
        tree = root.tree
        tree.accounts = root.subtree()
        for account in tree.accounts:
            account.tree = tree
            tree.limited.update(resource for _, resource in account.nominal)
            if account.parent and not account.listed:
                account.listed = account.parent.listed
        for account in reversed(tree.accounts):
            account.total_pools()
        for (_, resource), total in root.pool.items():
            tree.totals[resource] += total
        self.dirty[tree] = None

    def mark_dirty(self, queue: str | None) -> None:
        if account := self.accounts.get(queue or ""):
            self.dirty[account.tree] = None

    def count(self, attempt: Attempt, sign: int, *, stopping: bool) -> None:
        if (account := self.accounts.get(attempt.queue or "")) is None:
            return
        charges = charges_of([attempt])
        self.dirty[account.tree] = None
        account.charge(charges, sign, When.NOW)
        if stopping:
            return
        account.charge(charges, sign, When.LATER)
        account.held_at[attempt.priority].update({pair: sign * charged for pair, charged in charges.items()})
        if sign > 0:
            account.holders[attempt.id] = attempt
        else:
            del account.holders[attempt.id]
            if not any(account.held_at[attempt.priority].values()):
                del account.held_at[attempt.priority]


def charges_of(attempts: Iterable[Attempt]) -> Counter[FlavorResource]:
    charges: Counter[FlavorResource] = Counter()
    for attempt in attempts:
        amounts = attempt.charges
        for resource, flavor in attempt.flavors.items():
            charges[flavor, resource] += amounts[resource]
    return charges
