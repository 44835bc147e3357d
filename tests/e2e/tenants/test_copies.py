"""What a sandbox can make a copy out of it write."""

import pytest

pytestmark = [pytest.mark.gvisor, pytest.mark.slow]


def test_sparse_endless_and_very_many_files_stop_a_copy_and_leave_nothing(berth, tmp_path):
    box, out = berth.client.actors.create("box"), tmp_path / "out"
    box.exec("mkdir /tmp/sparse many; echo >/tmp/sparse/a; truncate -s 8G /tmp/sparse/z; cd many; seq 50 | xargs touch")
    box.exec("sync", check=True)
    out.mkdir()

    for mend, *arguments in (
        ("--max-size", "actor", "cp", "box:/tmp/sparse", out),
        ("--max-entries", "actor", "cp", "box:many", out, "--max-entries", "50"),
        ("--max-entries", "volume", "cp", "actor/box:app/many", out, "--max-entries", "50"),
        ("--max-entries", "actor", "cp", "box:many", "box:twin", "--max-entries", "50"),
    ):
        assert mend in berth.cli(*arguments, code=1).stderr
        assert list(out.iterdir()) == []
    endless = berth.cli("actor", "cp", "box:/dev/zero", "-", "--max-size", "1Mi", code=1)
    assert len(endless.stdout) <= 1 << 20

    berth.cli("actor", "cp", "box:many", out, "--max-entries", "51")
    assert len(list((out / "many").iterdir())) == 50
