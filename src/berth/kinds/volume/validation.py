"""What a Volume must obey."""

from berth.model.spec.cluster_objects import Volume, VolumeSpec
from berth.validation.rules import Rules
from berth.validation.volumes import check_size


def _volume(spec: VolumeSpec) -> VolumeSpec:
    check_size(spec.size, ("size",))
    return spec


MANIFESTS = (Volume,)
RULES: Rules = {VolumeSpec: _volume}
