"""The template that needs no applying: a sandbox with the host's Python, which runs the commands that it is given."""

from berth.model.names import PYTHON_TEMPLATE
from berth.model.spec.manifests import ActorTemplate, Metadata
from berth.model.spec.specs import ActorTemplateSpec
from berth.model.spec.tasks import HOST_IMAGE, Bounds, RuntimeName, TaskSpec

_SPEC = ActorTemplateSpec(
    task=TaskSpec(
        runtime=RuntimeName.GVISOR,
        image=HOST_IMAGE,
        passive=True,
        resources={"memory": "256Mi"},
        limits=Bounds(memory="4Gi", processes=1024),
    )
)


def python_template(namespace: str) -> ActorTemplate:
    return ActorTemplate(metadata=Metadata(name=PYTHON_TEMPLATE, namespace=namespace), spec=_SPEC)
