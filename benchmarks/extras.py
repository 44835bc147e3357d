"""What a sandbox pays for what it may do without: outbound rules, and the guest that runs commands."""

from pathlib import Path
from statistics import median

from benchmarks.harness.cluster import Cluster, berth_up, document
from benchmarks.harness.machine import require_gvisor
from benchmarks.harness.results import Failure, Row, say
from benchmarks.harness.timing import milliseconds, settle, turns
from benchmarks.harness.usage import family, pss_mib
from berth.cli.demo.manifests import TEMPLATE

RULE = {"allow": ["203.0.113.0/24"], "dns": False}
"""The counter calls nobody, so nothing is sent there."""

_RELAY_AND_FENCE = ["nft", "slirp4netns"]
_OPEN, _CLOSED = "open", "closed"


def measure(quick: bool) -> list[Row]:
    require_gvisor()
    with berth_up() as berth:
        berth.add_counters([_CLOSED], workers=2)
        # A template for each side, since what is made ahead for one follows the rule of its last actor.
        spec = berth.client.get("template", TEMPLATE)["spec"]
        berth.client.apply([document("ActorTemplate", _OPEN, spec)])
        berth.client.apply([document("Actor", _OPEN, {"template": _OPEN, "outbound": RULE})])
        rounds = 2 if quick else 20
        return [_wake(berth, rounds), _guest(berth), _create(berth, rounds)]


def _wake(berth: Cluster, rounds: int) -> Row:
    times_ms: dict[str, list[float]] = {_OPEN: [], _CLOSED: []}
    for actor in turns(list(times_ms), 2 + rounds):
        settle()
        times_ms[actor].append(milliseconds(berth.visit, actor))
        berth.suspend(actor)
    berth.visit(_OPEN)
    settle()
    helpers = {pid: name for pid, name in family(berth.pid).items() if name in _RELAY_AND_FENCE and _in_sandbox(pid)}
    if sorted(helpers.values()) != sorted(_RELAY_AND_FENCE * (count := max(1, len(helpers) // 2))):
        raise Failure(f"Expected a fence for each relay, and found {helpers}.")
    say(f"  A relay and its fence hold {pss_mib(*helpers) / count:.1f} MiB")
    berth.suspend(_OPEN)
    ruled, plain = (median(samples[2:]) for samples in times_ms.values())
    return Row("Wake with outbound rules, p50", "the same with `deny`", ruled, plain, "ms", None)


def _in_sandbox(pid: int) -> bool:
    """The agent has an `nft` of its own too."""
    return "-gvisor-" in Path(f"/proc/{pid}/cgroup").read_text()


def _create(berth: Cluster, rounds: int) -> Row:
    rules = {"open-box": RULE, "closed-box": None}
    berth.client.apply([document("ActorTemplate", name, {"task": {"passive": True}}) for name in rules])
    for name in rules:
        berth.client.wait("template", name, "Ready")
    berth.await_packing()

    def create(template: str) -> None:
        box = berth.client.actors.create("box", template=template, outbound=rules[template])
        box.exec(["/usr/bin/true"], check=True)

    times_ms: dict[str, list[float]] = {name: [] for name in rules}
    for template in turns(list(rules), 3 + rounds):  # The first three use up the instances that had no network.
        settle()
        times_ms[template].append(milliseconds(create, template))
        berth.client.actors.named("box").delete()
    ruled, plain = (median(samples[3:]) for samples in times_ms.values())
    return Row("Create and first exec with outbound rules, p50", "the same with `deny`", ruled, plain, "ms", None)


def _guest(berth: Cluster) -> Row:
    def snapshot_mib() -> float:
        return float(berth.client.suspend(_CLOSED)["status"]["snapshot"]["sizeBytes"] / 2**20)

    before = snapshot_mib()
    berth.client.actors.named(_CLOSED).exec(["/usr/bin/true"], check=True)
    return Row("Snapshot of an actor that has run a command", "the same before", snapshot_mib(), before, "MiB", None)
