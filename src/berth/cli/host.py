"""The commands about this machine, which need no server: setup, doctor and completion."""

import click
from click.shell_completion import get_completion_class

from berth.cli import options
from berth.cli.output import print_data, say


@click.command()
def setup() -> None:
    """Install gVisor and Podman, for every data folder on this machine."""
    from berth.agent.runtimes.gvisor.install import install_packages, install_runsc

    install_packages(say)
    runsc = install_runsc(say)
    say(f"gVisor is at {runsc}. `berth doctor` shows whether this host can run it, and Podman.")


@click.command()
@options.output_option("json", "yaml")
def doctor(output: str | None) -> None:
    """Show what this host can do, and how to mend the rest."""
    from msgspec import to_builtins

    from berth.agent.doctor import examine

    report = examine()
    if output:
        print_data(to_builtins(report), output)
        return
    width = max(len(check.name) for check in report.checks)
    for check in report.checks:
        say(f"{'ok' if check.ok else 'NO'}  {check.name:{width}}  {check.detail}")
        if check.mend and not check.ok:
            say(f"    {'':{width}}  {check.mend}")
    say()
    others = [name for name, usable in (("gVisor", report.gvisor), ("Podman", report.podman)) if usable]
    runtimes = f"{', '.join(['processes', *others[:-1]])} and {others[-1]}" if others else "processes only"
    say(f"This host can run {runtimes}.")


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
