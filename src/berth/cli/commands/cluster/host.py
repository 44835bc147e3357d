"""The commands about this machine, which need no server: setup, doctor and completion."""

import re
from datetime import date

import click
from click.shell_completion import get_completion_class

from berth.cli import options
from berth.cli.render.output import echo, print_data
from berth.model.errors import Invalid


@click.command()
@click.option("--release", metavar="NUMBER", help="Add this release of gVisor, such as one that a snapshot needs.")
@click.option("--from", "site", metavar="URL", envvar="BERTH_GVISOR_MIRROR", help="A mirror of gVisor's releases.")
def setup(release: str | None, site: str | None) -> None:
    """Install gVisor and Podman, for every data folder on this machine."""
    from berth.agent.runtimes import packages
    from berth.agent.runtimes.gvisor.releases import downloads, install, risks, runsc

    if release is not None and not re.fullmatch(r"20[0-9]{6}\.[0-9]+", release):
        raise Invalid(f'"{release}" is not a release of gVisor. Write it as in {runsc.PINNED_RELEASE}.')
    if site and not site.startswith(("https://", "http://", "file:///")):
        raise Invalid(f'"{site}" is not the URL of a mirror. Begin it with https://, http:// or file:///.')
    packages.install_packages(echo)
    if release:
        install.install_release(release, echo, site or downloads.SITE)
    else:
        install.install_runsc(echo, site or downloads.SITE)
    in_use = runsc.find_runsc()
    echo(f"Agents that start from now on use runsc {in_use.version}, at {in_use.path}.")
    if found := risks.risks_of(in_use, date.today()):
        echo(" ".join((*found.values(), risks.mend_for(in_use))))
    echo("`berth doctor` shows whether this host can run gVisor and Podman.")


@click.command()
@options.output_option("json", "yaml")
def doctor(output: str | None) -> None:
    """Show what this host can do, and how to fix the rest."""
    from msgspec import to_builtins

    from berth.agent.runtimes.doctor import examine

    report = examine()
    if output:
        print_data(to_builtins(report), output)
        return
    width = max(len(check.name) for check in report.checks)
    for check in report.checks:
        echo(f"{'ok' if check.ok else 'NO'}  {check.name:{width}}  {check.detail}")
        if check.mend and not check.ok:
            echo(f"    {'':{width}}  {check.mend}")
    echo()
    others = [name for name, usable in (("gVisor", report.gvisor), ("Podman", report.podman)) if usable]
    runtimes = f"{', '.join(['processes', *others[:-1]])} and {others[-1]}" if others else "processes only"
    echo(f"This host can run {runtimes}.")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print a script that completes commands, kinds and names.

    \b
    bash, in ~/.bashrc:  eval "$(berth completion bash)"
    zsh, in ~/.zshrc:    eval "$(berth completion zsh)"
    fish:                berth completion fish | source
    """
    completer = get_completion_class(shell)
    assert completer, "click has all three built in"
    click.echo(completer(ctx.find_root().command, {}, "berth", "_BERTH_COMPLETE").source())
