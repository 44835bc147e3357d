"""An Image has no spec to check."""

from berth.model.spec.cluster_objects import Image
from berth.validation.rules import Rules

MANIFESTS = (Image,)
RULES: Rules = {}
