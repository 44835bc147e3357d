"""What a node may say that it is, if the maker of its join token has limited that."""

from fnmatch import fnmatchcase

from msgspec.structs import replace

from berth.model.api.access import JoinLimits
from berth.model.errors import Forbidden, Invalid
from berth.model.link.messages import NodeInfo
from berth.model.names import HOSTNAME_LABEL, check_name
from berth.validation.labels import check_labels

MAX_PAIRS = 64


def check(limits: JoinLimits) -> None:
    check_name(limits.node.replace("*", "x"))
    if len(limits.labels) + len(limits.taints) > MAX_PAIRS:
        raise Invalid(f"A join token can have {MAX_PAIRS} labels and taints.")
    check_labels(limits.labels)
    check_labels(limits.taints)


def require_name(limits: JoinLimits | None, name: str) -> None:
    if limits and not fnmatchcase(name.lower(), limits.node.lower()):
        raise Forbidden(f'This join token is for the name "{limits.node}" only. Choose such a --name.')


def impose(limits: JoinLimits | None, node: NodeInfo) -> NodeInfo:
    """The node with its token's labels and taints. It may add taints, which only keep work away."""
    if limits is None:
        return node
    labels = {HOSTNAME_LABEL: node.name} | limits.labels
    if claimed := [f"{key}={value}" for key, value in node.labels.items() if labels.get(key) != value]:
        raise Forbidden(f"This node's join token did not give it the label {claimed[0][:300]}. Leave that --label out.")
    return replace(node, labels=labels, taints=node.taints | limits.taints)
