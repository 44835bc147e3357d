from berth.model.spec.fields import Spec
from berth.model.spec.manifests import Manifest
from berth.model.spec.tasks import TaskSpec
from berth.model.spec.workloads import Recovery


class DaemonSetSpec(Spec, frozen=True, kw_only=True):
    task: TaskSpec
    recovery: Recovery = Recovery()


class DaemonSet(Manifest, frozen=True, kw_only=True):
    spec: DaemonSetSpec

    @property
    def tasks(self):
        return {("spec", "task"): self.spec.task}
