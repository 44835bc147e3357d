"""What a service must obey: where it runs, and which ports it takes there."""

from msgspec.structs import replace

from berth.kinds.service.spec import Service, ServiceSpec, Update
from berth.model.errors import Invalid
from berth.model.spec.tasks import TaskSpec
from berth.validation.labels import check_key
from berth.validation.rules import Rules, check_dependencies
from berth.validation.tasks import check_task
from berth.validation.volumes import check_one_writer


def _service(spec: ServiceSpec) -> ServiceSpec:
    task = check_task(spec.task, probed=True)
    check_one_writer([(("task",), task, spec.replicas)], "replicas")
    if spec.node and spec.node_selector:
        raise Invalid('"node" already says where the service runs. Remove one of the two.', path=("nodeSelector",))
    if spec.spread_by is not None:
        check_key(spec.spread_by, "label", ("spreadBy",))
    port = task.ports[0].host if task.ports else task.env.get("PORT")
    one_port = spec.node and port and (task.ports or not task.has_own_network)
    if one_port and spec.update is Update.ROLLING:
        cause = f'a new replica cannot start beside the old one, which has port {port} on the node "{spec.node}"'
        raise Invalid(f"{cause}. Write `update: replace`, or let Berth pick the port.", path=("update",))
    if one_port and spec.replicas > 1:
        cause = f'{spec.replicas} replicas cannot all have port {port} on the node "{spec.node}"'
        raise Invalid(f'{cause}. Run one, let Berth pick the port, or use "nodeSelector".', path=("replicas",))
    if spec.tcp_port in _ports_on_node(task):
        cause = f"the task itself takes port {spec.tcp_port} on its node, and so would that node's router"
        raise Invalid(f"{cause}. Choose another, or let Berth pick the task's port.", path=("tcpPort",))
    return replace(spec, task=task)


def _ports_on_node(task: TaskSpec) -> list[int]:
    if task.ports:
        return [mapping.host for mapping in task.ports]
    port = task.env.get("PORT")
    return [int(port)] if isinstance(port, str) and not task.has_own_network else []


MANIFESTS = (Service,)
RULES: Rules = {ServiceSpec: _service, Service: check_dependencies}
