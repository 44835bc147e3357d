import subprocess

from berth.system.disks import DiskWatch, archive_bytes


def test_folders_on_one_disk_are_one_disk_even_before_they_exist(tmp_path):
    watch = DiskWatch("The")

    watch.look({tmp_path: 1, tmp_path / "not" / "yet": 2})

    assert [(disk.path, disk.saves_bytes, disk.free_bytes > 0) for disk in watch.disks] == [(str(tmp_path), 3, True)]


def test_a_folder_is_measured_as_tar_would_write_it(tmp_path):
    (tmp_path / "deep" / "er").mkdir(parents=True)
    (tmp_path / "deep" / "er" / "data").write_bytes(bytes(300_000))
    (tmp_path / "again").hardlink_to(tmp_path / "deep" / "er" / "data")
    (tmp_path / "elsewhere").symlink_to("/usr")
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(700_000)

    written = len(subprocess.run(["tar", "-c", "."], cwd=tmp_path, capture_output=True, check=True).stdout)

    assert 0.98 * written < archive_bytes(tmp_path) <= written
    assert archive_bytes(tmp_path / "gone") == 0
