"""What a sandbox pays for what it may do without: outbound rules, and the guest that runs commands."""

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
        berth.client.apply([document("Actor", _OPEN, {"template": TEMPLATE, "outbound": RULE})])
        return [_outbound(berth, rounds=2 if quick else 20), _guest(berth)]


def _outbound(berth: Cluster, rounds: int) -> Row:
    times_ms: dict[str, list[float]] = {_OPEN: [], _CLOSED: []}
    for actor in turns(list(times_ms), 1 + rounds):
        settle()
        times_ms[actor].append(milliseconds(berth.visit, actor))
        berth.suspend(actor)
    berth.visit(_OPEN)
    helpers = {pid: name for pid, name in family(berth.pid).items() if name in _RELAY_AND_FENCE}
    if sorted(helpers.values()) != _RELAY_AND_FENCE:
        raise Failure(f"Expected one relay and one fence, and found {helpers}.")
    say(f"  The relay and the fence hold {pss_mib(*helpers):.1f} MiB")
    ruled, plain = (median(samples[1:]) for samples in times_ms.values())
    return Row("Wake with outbound rules, p50", "the same with `deny`", ruled, plain, "ms", None)


def _guest(berth: Cluster) -> Row:
    def snapshot_mib() -> float:
        return float(berth.client.suspend(_CLOSED)["status"]["snapshot"]["sizeBytes"] / 2**20)

    before = snapshot_mib()
    berth.client.actors.named(_CLOSED).exec(["/usr/bin/true"], check=True)
    return Row("Snapshot of an actor that has run a command", "the same before", snapshot_mib(), before, "MiB", None)
