"""`berth demo`: a tour of actors in a data folder of its own, and then how to do the same by hand."""

import shlex
import shutil
import sys
from pathlib import Path

import click

from berth.cli.demo.cluster import demo_cluster
from berth.cli.demo.manifests import example_documents
from berth.cli.demo.tour import Tour
from berth.cli.render.output import as_yaml, echo


@click.command()
@click.option(
    "--actors",
    default=50,
    show_default=True,
    type=click.IntRange(10, 1000),
    metavar="N",
    help="How many actors to make. Each is woken twice, and its snapshots take about 20 MB of disk.",
)
@click.option("--manifest", is_flag=True, help="Only print the counter's manifests, for `berth apply -f -`.")
def demo(actors: int, manifest: bool) -> None:
    """Watch 50 actors sleep and wake on 4 workers. Leaves nothing behind."""
    from berth.agent.runtimes.doctor import examine

    host = examine()
    if manifest:
        click.echo("---\n".join(map(as_yaml, example_documents(gvisor=host.gvisor))), nl=False)
        return
    if host.gvisor:
        echo("Berth's demo, on gVisor: a sleeping actor keeps its memory and its files.")
    else:
        echo("Berth's demo, on plain processes, because gVisor cannot run here:")
        for check in host.checks:
            if not check.ok:
                echo(f"   {check.name}: {check.detail} {check.mend or ''}".rstrip())
        echo("What is lost: the sandbox, and a sleeping actor's memory. It keeps only its working folder.")
        echo(f"To get gVisor, run `{_berth()} setup` and then this demo as root, on Linux.")
    with demo_cluster() as cluster:
        Tour(cluster, actors=actors, gvisor=host.gvisor).run()
    _show_steps(gvisor=host.gvisor)


def _show_steps(*, gvisor: bool) -> None:
    berth = _berth()
    example = Path("examples", "counter.yaml" if gvisor else "counter-process.yaml")
    curl = "curl -H 'Host: c1.default.localhost' http://127.0.0.1:7401/"
    echo()
    echo("The demo has stopped and removed its data. To do the same by hand, leave this running:")
    echo(f"   {berth} up")
    echo("and in another terminal:")
    echo(f"   {berth} apply -f {example}" if example.is_file() else f"   {berth} demo --manifest | {berth} apply -f -")
    for step in (curl, f"{berth} actor suspend c1", curl, f"{berth} get actors", f"{berth} down"):
        echo(f"   {step}")


def _berth() -> str:
    """What to type for this Berth in a new terminal, where no virtual environment is active."""
    script = Path(sys.executable).with_name("berth")
    if sys.prefix == sys.base_prefix and shutil.which("berth"):
        return "berth"
    if not script.exists():
        return f"{shlex.quote(sys.executable)} -m berth"
    nearby = script.is_relative_to(Path.cwd()) and script.parent != Path.cwd()
    return shlex.quote(str(script.relative_to(Path.cwd()) if nearby else script))
