"""A Pod's spec as a task and its placement. The first container is the task, and the others are its companions."""

from dataclasses import dataclass
from typing import Any

from berth.formats.foreign.cursor import Cursor
from berth.formats.foreign.kubernetes import cpu_pooler, security
from berth.formats.foreign.kubernetes.claims import PodClaims
from berth.formats.foreign.kubernetes.containers import Container, Scope
from berth.formats.foreign.kubernetes.metadata import duration, present, reference
from berth.formats.foreign.kubernetes.placement import read_placement
from berth.formats.foreign.kubernetes.resources import pools_in, read_amount, read_resources, requests_of
from berth.model.errors import FieldPath
from berth.model.quantities import MEMORY
from berth.model.runtimes import RuntimeName
from berth.model.spec.tasks import OWN_NETWORK
from berth.validation.wording import quoted

_RUNTIMES = {
    **dict.fromkeys(("gvisor", "runsc"), RuntimeName.GVISOR),
    **dict.fromkeys(("runc", "crun", "nvidia"), RuntimeName.PODMAN),
}
# `kubectl get -o yaml` spells these out.
_DEFAULTS = {"dnsPolicy": "ClusterFirst", "schedulerName": "default-scheduler", "serviceAccountName": "default"}
_DEFAULT_START_TIMEOUT_S = 120


@dataclass
class Pod:
    task: dict[str, Any]
    placement: dict[str, Any]
    """`nodeSelector` and `tolerations`."""
    start_timeout: str | None
    origins: dict[FieldPath, Cursor]
    """By paths in the task."""
    claims: PodClaims
    written_host_paths: list[Cursor]
    port_names: dict[str, int]


def read_pod(spec: Cursor, scope: Scope, *, serves: bool) -> Pod:
    """`serves` is for a Service. `restartPolicy`, the deadline and the priority are left to the caller."""
    runtime = _runtime(spec["runtimeClassName"])
    sandboxed = runtime is RuntimeName.GVISOR
    containers = _by_name(spec)
    annotation = scope.annotations.get(cpu_pooler.ANNOTATION) or spec[cpu_pooler.ANNOTATION]
    processes = cpu_pooler.read_processes(annotation, containers)
    if len(processes) > 1:
        cause = "Berth divides the CPUs of one container of a Pod between processes"
        annotation.refuse(f"{cause}. Give each of these containers a Pod of its own.")
    main = containers[next(iter(processes or containers))]
    sidecars = [each for each in spec["initContainers"] if each["restartPolicy"].choice({"Always": True}, False)]
    init = [each for each in spec["initContainers"] if not each["restartPolicy"]]
    lasting = [main, *sidecars, *(each for each in containers.values() if each is not main)]

    claims = PodClaims(scope.siblings, scope.namespace, lasts=serves)
    readers = {cursor: Container(cursor, spec, scope, claims) for cursor in lasting + init}
    parts = {each: present(readers[each].read() | {"user": security.user_of(each, spec)}) for each in readers}
    named = {cursor: {"name": cursor["name"].text(), **part} for cursor, part in parts.items() if cursor is not main}
    task = {"runtime": runtime.value, **parts[main], **read_resources(spec, lasting, init, sandboxed=sandboxed)}
    task["init"] = [named[each] for each in init]
    task["companions"] = [named[each] | ({"sidecar": True} if each in sidecars else {}) for each in lasting[1:]]
    if task["cpuPools"]:
        _pin_companions(task["companions"], lasting[1:], sandboxed=sandboxed)
    if len(lasting) > 1 and spec["shareProcessNamespace"].boolean():
        hint = "Remove this, or run the programs that signal each other in one container."
        spec["shareProcessNamespace"].refuse(f"in Berth a container does not see another's processes. {hint}")
    if init and sidecars and sidecars[0].path < init[-1].path:
        sidecars[0]["restartPolicy"].warn("in Berth a sidecar starts after every init container has ended.")
    if processes:
        task |= {"processes": processes[main["name"].text()], "command": None, "args": None}
    task["stopGrace"] = duration(spec["terminationGracePeriodSeconds"]) or "30s"
    task["registrySecret"] = next((reference(each["name"]) for each in spec["imagePullSecrets"]), None)

    if claims:
        owner = "a new one belongs to the user of the first container that can write to it"
        spec["securityContext"]["fsGroup"].warn(f"Berth does not give a volume to this group: {owner}.")
    options = _options(spec, readers, sandboxed=sandboxed)
    port = _add_network(task, spec, lasting, serves=serves)
    start_timeout = _add_probes(task, lasting, port, serves=serves)
    task["podmanOptions"] += options
    _skip_defaults(spec)
    origins: dict[FieldPath, Cursor] = {(): main, ("env",): main["env"], ("resources",): main["resources"]}
    origins |= {("init", index): each for index, each in enumerate(init)}
    origins |= {("companions", index): each for index, each in enumerate(lasting[1:])}
    written = [path for each in readers.values() for path in each.written_host_paths]
    ports = (port for each in lasting for port in each["ports"] if port["name"].value)
    port_names = {port["name"].text(): port["containerPort"].integer() for port in ports}
    return Pod(present(task), read_placement(spec), start_timeout, origins, claims, written, port_names)


def _pin_companions(companions: list[dict[str, Any]], containers: list[Cursor], *, sandboxed: bool) -> None:
    """CPU-Pooler gives CPUs to a container, not to its Pod."""
    for companion, container in zip(companions, containers, strict=True):
        if sandboxed:
            container.refuse("a gVisor sandbox is pinned as a whole. Give this container a Pod of its own.")
        pools = pools_in(requests_of(container))
        companion |= {"cpuPools": pools} if pools else {"onDefaultPool": True}


def _runtime(field: Cursor) -> RuntimeName:
    if (name := field.text("runc")) not in _RUNTIMES:
        field.refuse(f"Berth has no runtime {quoted(name)}. Write gvisor for a sandbox, or remove it for a container.")
    return _RUNTIMES[name]


def _by_name(spec: Cursor) -> dict[str, Cursor]:
    containers: dict[str, Cursor] = {}
    for each in spec["containers"]:
        if containers.setdefault(each["name"].text(), each) is not each:
            each["name"].refuse("an earlier container has this name. Rename one.")
    if not containers:
        spec["containers"].refuse("a Pod needs a container. Add one, with a name and an image.")
    return containers


def _skip_defaults(spec: Cursor) -> None:
    for name, usual in _DEFAULTS.items():
        if spec[name].value == usual:
            spec.skip(name)
    for name in ("automountServiceAccountToken", "enableServiceLinks", "shareProcessNamespace"):
        if spec[name].boolean():
            spec[name].warn()


def _options(spec: Cursor, containers: dict[Cursor, Container], *, sandboxed: bool) -> list[str]:
    """Podman's options hold for all of a task's containers, so these must agree on what they may do."""
    asked = [security.container_options(cursor, spec) for cursor in containers]
    options = {option: field for each in asked for option, field in each.items()}
    for option, field in options.items():
        if all(option in each for each in asked) or sandboxed:
            continue
        if not security.is_restriction(option):
            hint = "Give it to all of them, or split the Pod."
            field.refuse(f"in Berth every container of the Pod would get this. {hint}")
        field.warn("in Berth this holds for every container of the Pod.")
    options |= security.pod_options(spec) | _resolver_options(spec)
    for cursor, container in containers.items():
        policy = cursor["imagePullPolicy"]
        if pull := policy.choice({"Always": "always", "Never": "never", "IfNotPresent": None}, None):
            policy.warn(f"an image is pulled if the node lacks it, rather than {pull}.")
        if container.shared_memory and (size := container.shared_memory["sizeLimit"]):
            options[f"--shm-size={read_amount(MEMORY, size)[1]}"] = size
        elif container.shared_memory:
            container.shared_memory.warn('without a "sizeLimit", /dev/shm has the runtime\'s usual size.')
    if not sandboxed:
        return list(options)
    for field in options.values():
        field.warn("this has no effect in a gVisor sandbox, which has a kernel of its own.")
    return []


def _resolver_options(spec: Cursor) -> dict[str, Cursor]:
    """Podman's replace the node's settings, as the policy None does. Under another they would have to be merged."""
    if spec["dnsPolicy"].value != "None":
        return {}
    spec.skip("dnsPolicy")
    config = spec["dnsConfig"]
    options = {f"--dns={each.text()}": each for each in config["nameservers"]}
    options |= {f"--dns-search={each.text()}": each for each in config["searches"]}
    for each in config["options"]:
        options["--dns-option=" + ":".join(filter(None, (each["name"].text(), each["value"].text(""))))] = each
    return options


def _add_network(task: dict[str, Any], spec: Cursor, containers: list[Cursor], *, serves: bool) -> int | None:
    """Give the task its network, and return the one port that the router and the probes use."""
    declared = [port for container in containers for port in container["ports"]]
    tcp = [port for port in declared if port["protocol"].text("TCP").upper() == "TCP"]
    for port in declared:
        port.skip("name", "containerPort")
    published = [port for port in tcp if port["hostPort"].integer(0)]
    env = task.get("env", {})
    candidates = [
        *(port["containerPort"].integer() for port in published),
        *([int(env["PORT"])] if str(env.get("PORT")).isdecimal() and len(env["PORT"]) < 6 else []),
        *(_port_of(each["readinessProbe"], each) for each in containers),
        *(port["containerPort"].integer() for port in tcp),
        *(_port_of(each[name], each) for each in containers for name in ("livenessProbe", "startupProbe")),
    ]
    served = next(filter(None, candidates), None)
    for port in declared:
        if port not in tcp:
            port["protocol"].warn("Berth passes on only TCP.")
        elif serves and spec["hostNetwork"].boolean() and port["containerPort"].integer() != served:
            port.warn(f"on the node's network, every call to a Pod goes to one port, here {served}.")

    on_host = spec["hostNetwork"].boolean()
    if task["runtime"] == RuntimeName.GVISOR:
        if on_host or published:
            field = published[0]["hostPort"] if published else spec["hostNetwork"]
            field.refuse("a gVisor sandbox has a network of its own. Remove this, and reach it through the router.")
        task["outbound"] = "allow"
    elif task.get("processes") and not on_host:
        if published:
            published[0]["hostPort"].refuse("these processes use the node's network, so no port is mapped. Remove it.")
        containers[0]["name"].warn("its processes, and so the whole Pod, use the node's network.")
    elif published and not on_host:
        for port in published:
            if port["hostIP"].text("") not in ("", "0.0.0.0"):
                port["hostIP"].refuse("Berth opens a hostPort on all of the node's addresses. Remove one of the two.")
        task["ports"] = [
            {"host": each["hostPort"].integer(), "container": each["containerPort"].integer()} for each in published
        ]
        return served
    elif not on_host:
        task["podmanOptions"].append(OWN_NETWORK)
    if served and (serves or any(each["readinessProbe"] or each["startupProbe"] for each in containers)):
        task["env"] = {"PORT": str(served)} | env
    return served


def _port_of(probe: Cursor, container: Cursor) -> int | None:
    if not (port := probe["httpGet"]["port"] or probe["tcpSocket"]["port"] or probe["grpc"]["port"]):
        return None
    named = (each["containerPort"] for each in container["ports"] if each["name"].value == port.text())
    return next(named, port).integer()


def _add_probes(task: dict[str, Any], containers: list[Cursor], port: int | None, *, serves: bool) -> str | None:
    """Give the task its probes, and return how long it may take to start if that is longer than usual."""

    def first(name: str) -> tuple[Cursor, dict[str, Any]] | None:
        read = ((each[name], _read_probe(each[name], each, port, own=each is containers[0])) for each in containers)
        return next(((cursor, probe) for cursor, probe in read if probe), None)

    ready, startup, live = first("readinessProbe"), first("startupProbe"), first("livenessProbe") if serves else None
    if live:
        task["live"] = live[1]
    # Liveness counts from when a task is ready, so without another probe it also has to tell when that is.
    if gate := ready or startup or live:
        task["ready"] = gate[1]
    if ready and startup:
        startup[0].warn("the readiness probe tells when the Pod has started, within the time that this one allows.")
    allowed_s = sum(
        each["initialDelaySeconds"].integer(0) + each["periodSeconds"].integer(10) * each["failureThreshold"].integer(3)
        for each, _ in filter(None, (startup, ready, live))
    )
    return f"{allowed_s}s" if allowed_s > _DEFAULT_START_TIMEOUT_S else None


def _read_probe(probe: Cursor, container: Cursor, port: int | None, *, own: bool) -> dict[str, Any] | None:
    if not probe:
        return None
    way: dict[str, Any]
    if probe["exec"]:
        if not own:
            probe.warn("Berth runs a probe's command only in the Pod's first container.")
            return None
        way = {"exec": probe["exec"]["command"].texts()}
    elif _port_of(probe, container) != port:
        probe.warn(f"Berth probes only the port that it passes requests to, here {port}.")
        return None
    elif probe["httpGet"] and probe["httpGet"]["scheme"].text("HTTP") == "HTTP":
        way = {"http": "/" + probe["httpGet"]["path"].text("").removeprefix("/")}
    else:
        (probe["grpc"] or probe["httpGet"]).warn("Berth checks only that the port takes connections.")
        way = {"tcp": True}
    if probe["successThreshold"].value == "1":
        probe.skip("successThreshold")
    return way | {
        "every": f"{probe['periodSeconds'].integer(0) or 10}s",
        "timeout": f"{probe['timeoutSeconds'].integer(0) or 1}s",
        "failures": probe["failureThreshold"].integer(0) or 3,
    }
