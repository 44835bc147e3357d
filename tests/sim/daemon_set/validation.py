from msgspec.structs import replace

from berth.validation.tasks import check_task
from tests.sim.daemon_set.spec import DaemonSet, DaemonSetSpec

MANIFESTS = (DaemonSet,)
RULES = {DaemonSetSpec: lambda spec: replace(spec, task=check_task(spec.task))}
