"""WorkerPools, and the choice of one for a template. Substrate chooses at each wake, and Berth's template names it."""

from collections import Counter
from dataclasses import dataclass

from berth.formats.foreign.context import Converted, ReadContext, manifest
from berth.formats.foreign.cursor import Cursor
from berth.formats.foreign.kubernetes.metadata import berth_name
from berth.formats.foreign.kubernetes.placement import OPERATORS, meets, read_tolerations
from berth.formats.foreign.substrate.fields import at, check_class, identity, needed_map
from berth.formats.foreign.substrate.variables import is_unset, needed
from berth.model.names import DEFAULT_POOL
from berth.validation.wording import quoted


@dataclass(frozen=True)
class Pool:
    name: str
    written_name: str
    namespace: str
    labels: dict[str, str]
    memory_limit: str | None
    converted: Converted


def read_pools(documents: list[Cursor], context: ReadContext) -> list[Pool]:
    uses = Counter(str(document["metadata"]["name"].value).lower() for document in documents)
    return [_pool(document, uses, context) for document in documents]


def _pool(document: Cursor, uses: Counter[str], context: ReadContext) -> Pool:
    written, labels = identity(document, context)
    spec, namespace = document["spec"], document["metadata"]["namespace"]
    name = f"{namespace.value}-{written}" if namespace and uses[written.lower()] > 1 else written
    namespace.warn(f"a pool belongs to the whole cluster in Berth, where this one is {quoted(name)}.")
    check_class(spec["sandboxClass"], context)
    template = spec["template"]
    native = {
        "workers": spec["replicas"].text() if is_unset(spec["replicas"], context) else spec["replicas"].integer(),
        "nodeSelector": needed_map(template["nodeSelector"], context) | _affinity(template["nodeAffinity"]),
        "tolerations": read_tolerations(template["tolerations"]),
    }
    converted = Converted(manifest("WorkerPool", name, native, labels=labels), document)
    converted.fields = {("spec",): template, ("spec", "workers"): spec["replicas"]}
    return Pool(name, written, namespace.text(""), labels, _memory_limit(template["resources"], context), converted)


def _affinity(affinity: Cursor) -> dict[str, str]:
    terms = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"].items()
    selector: dict[str, str] = {}
    cause = "Berth selects nodes by one value for each label. Label the nodes, and write a nodeSelector."
    for term in terms:
        if terms[1:] or term["matchFields"]:
            term.refuse(cause)
        for each in term["matchExpressions"]:
            if each["operator"].text() != "In" or len(values := each["values"].texts()) != 1:
                each.refuse(cause)
            selector[each["key"].text()] = values[0]
    return selector


def _memory_limit(resources: Cursor, context: ReadContext) -> str | None:
    """An actor has its worker to itself, so the worker's limit is the actor's."""
    for amounts in (resources["requests"], resources["limits"]):
        for name, amount in amounts.entries().items():
            if "/" in name:
                amount.refuse("Berth passes no device into a sandbox. Remove it, or run this work as a Service.")
    return needed(resources["limits"]["memory"], context, "") or None


def choose_pool(spec: Cursor, namespace: str | None, pools: list[Pool], context: ReadContext) -> Pool | None:
    """None is the default pool."""
    reference, selector = at(spec, "workerPoolRef"), at(spec, "workerSelector")
    if reference:
        name, home = berth_name(needed(reference["name"], context)), reference["namespace"].text(namespace or "")
        fitting = [pool for pool in pools if pool.written_name == name and pool.namespace in (home, "")]
    else:
        rules = [(key, "In", [value]) for key, value in needed_map(at(selector, "matchLabels"), context).items()]
        for each in at(selector, "matchExpressions"):
            rules.append((each["key"].text(), each["operator"].choice(OPERATORS), each["values"].texts()))
        fitting = [pool for pool in pools if all(meets(pool.labels, *rule) for rule in rules)]
    asked = reference or selector
    if not fitting:
        if any(pool.converted.origin.file == spec.file for pool in pools):
            asked.refuse("no WorkerPool in these files matches this. Mend it, or name the pool's file with another -f.")
        asked.warn(
            f'no WorkerPool in these files matches this, so the template uses the pool "{DEFAULT_POOL}", on any node. '
            "To keep its own, name the pool's file with another -f."
        )
        return None
    chosen = min(fitting, key=lambda pool: (pool.converted.origin.file != spec.file, pool.namespace != namespace))
    if fitting[1:]:
        message = f"{len(fitting)} pools match, and a template has one in Berth. It uses {quoted(chosen.name)}."
        if asked:
            asked.warn(message)
        else:
            context.warnings.append(f"{spec.place}: warning: {message}")
    return chosen
