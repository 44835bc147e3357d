"""`berth backup` and `berth restore`."""

import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from berth.cli.commands.cluster.database_url import DATABASE_VARIABLE, conceal
from berth.cli.render.output import echo
from berth.client import Json, connect
from berth.client.location import data_folder
from berth.model.errors import Conflict, Invalid
from berth.model.quantities import seconds
from berth.system.files import sync

if TYPE_CHECKING:
    from berth.model.api.backups import Contents


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--without-keys", is_flag=True, help="Leave out the sealing key and the authority's. Keep them yourself.")
@click.option("--without-snapshots", is_flag=True, help="Leave out the snapshots, and volumes' copies.")
@click.option("--wait", metavar="DURATION", help="For fresh copies of volumes; 0s takes the last.  [default: 2m]")
def backup(file: Path, without_keys: bool, without_snapshots: bool, wait: str | None) -> None:
    """Back up the running cluster into one file, which is encrypted if BERTH_KEY_PASSPHRASE is set."""
    from berth.server.auth.passphrase import PASSPHRASE_VARIABLE
    from berth.server.backup.encryption import decrypted, encrypted
    from berth.server.backup.file_format import Reader

    passphrase, title = os.environ.get(PASSPHRASE_VARIABLE, ""), "The backup that the server sent"
    if not file.parent.is_dir() or (file.exists() and not file.is_file()):
        raise Invalid(f"{file} cannot be written. Name a plain file in a folder that exists.")
    wait_s = None if wait is None else seconds(wait)
    # Only its owner may read the draft, and an earlier backup stays until this one has been read back whole.
    descriptor, name = tempfile.mkstemp(prefix=f".{file.name}.", dir=file.parent)
    try:
        with os.fdopen(descriptor, "w+b") as draft, connect() as client:
            chunks = client.backup(keys=not without_keys, snapshots=not without_snapshots, wait_s=wait_s)
            draft.writelines(encrypted(chunks, passphrase) if passphrase else chunks)
            contents = Reader(decrypted(draft, title, passphrase), title).check()
            os.fsync(descriptor)
        Path(name).replace(file)
    finally:
        Path(name).unlink(missing_ok=True)
    sync(file.parent)
    echo(f"Backed up to {file}: {_totals(contents)}.")
    _print_omissions(contents)
    if without_keys:
        echo("Not in it: the keys. To restore it takes secrets.key and tls/ca.pem from the server's data folder.")
    if passphrase:
        echo(f"It is encrypted. To restore it takes the same {PASSPHRASE_VARIABLE}.")
    elif not without_keys:
        echo(f"It holds the cluster's keys, so guard it as you do the server, or set {PASSPHRASE_VARIABLE}.")


@click.command()
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--database", metavar="URL", help="An empty one.  [default: BERTH_DATABASE, or SQLite in the data folder]"
)
@click.option("--snapshots", metavar="FOLDER|URL", help="Where the server is to keep them, as for `berth server`.")
@click.option("--confirm", is_flag=True, help="With the server running: show what nodes will lose, and go ahead.")
@click.option("--yes", is_flag=True, help="With --confirm: do not ask.")
def restore(file: Path | None, database: str | None, snapshots: str | None, confirm: bool, yes: bool) -> int:
    """Restore a backup into an empty data folder; then start the server, and --confirm."""
    if confirm and not (file or database or snapshots):
        return _confirm(yes)
    if confirm or yes or file is None:
        raise Invalid("Run `berth restore FILE`, start the server, and then run `berth restore --confirm` alone.")
    conceal(database := database or os.environ.get(DATABASE_VARIABLE))
    from berth.server.auth.passphrase import PASSPHRASE_VARIABLE
    from berth.server.backup import restore as offline

    if database and (database.startswith("sqlite://") or ":" not in database):
        database = str(Path(database.removeprefix("sqlite:///")).absolute())
    contents = offline.restore(file, data_folder(), database, snapshots, os.environ.get(PASSPHRASE_VARIABLE, ""))
    echo(f"Restored {_totals(contents)}.")
    _print_omissions(contents)
    flags = " and ".join(flag for flag, given in (("--database", database), ("--snapshots", snapshots)) if given)
    same = f", with the same {flags}" if flags else ""
    echo("Its tokens are suspended, since any may have been revoked after the backup. See `berth token reinstate`.")
    echo(f"See that the earlier server has stopped, start this one{same}, and run `berth restore --confirm`.")
    return 0


def _totals(contents: "Contents") -> str:
    objects, tokens = (contents.rows.get(table, 0) for table in ("objects", "tokens"))
    volumes = f"{_count(contents.volumes, 'volume')}, " if contents.volumes else ""
    return (
        f"{_count(objects, 'object')}, {volumes}{_count(tokens, 'token')} and {_count(contents.snapshots, 'snapshot')}"
    )


def _print_omissions(contents: "Contents") -> None:
    if contents.left_out:
        place = contents.store[:1].lower() + contents.store[1:]
        echo(f"Not in the backup: {_count(contents.left_out, 'snapshot')} in {place}.")
    for node, count in sorted(contents.on_nodes.items()):
        echo(f'Not in the backup: {_count(count, "snapshot")} on node "{node}" only.')
    if contents.missed:
        echo(f"Not in the backup: {_count(contents.missed, 'snapshot')} that could not be read.")
        for words in contents.missed_named:
            echo(f"  {words}.")
    if contents.volumes_behind:
        echo(f"Not in the backup: the latest writes to {_count(contents.volumes_behind, 'volume')}.")
        for words in contents.behind_named:
            echo(f"  {words}.")


def _confirm(yes: bool) -> int:
    with connect() as client:
        _print_survey(survey := client.survey_restore())
        if not (survey["onHold"] or survey["strays"]):
            echo("The restore has been confirmed already.")
            return 0
        if not (yes or sys.stdin.isatty()):
            raise Conflict("Nothing was changed. To go ahead without a terminal, add --yes.")
        if not (yes or click.confirm("Go ahead?")):
            return 1
        client.confirm_restore()
    echo("The restore is confirmed.")
    return 0


def _print_survey(survey: Json) -> None:
    for strays in survey["strays"]:
        echo(f"{strays['holder']} has what the database does not know. This will be removed:")
        for sort, count in strays["counts"].items():
            owners = strays.get("owners", {})
            named = [f"{each} ({owners[each]})" if each in owners else each for each in strays["named"][sort]]
            echo(f"  {_count(count, sort)}: {', '.join(named)}{', ...' if count > len(named) else ''}")
    if not survey["strays"]:
        echo("Nothing was found that the database does not know.")
    if survey["gone"]:
        echo(f"Running in the backup but not now, so to be started again or rolled back: {', '.join(survey['gone'])}.")
    if survey["away"]:
        echo(f"Out of reach, and to lose their unknown tasks when they return: {', '.join(survey['away'])}.")
    if survey["takenBack"]:
        echo(f"To be trusted again, so delete any that was deleted since the backup: {', '.join(survey['takenBack'])}.")
    if survey["revoked"]:
        echo(f"Deleted or revoked since the backup, and to be refused: {', '.join(survey['revoked'])}.")
    if survey["suspended"]:
        echo(f"Suspended until `berth token reinstate`: {', '.join(survey['suspended'])}.")


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
