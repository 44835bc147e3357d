"""A Quota has no rule beyond its types."""

from berth.model.spec.cluster_objects import Quota
from berth.validation.rules import Rules

MANIFESTS = (Quota,)
RULES: Rules = {}
