import os

from berth.system.files import remove_tree


def test_a_tree_goes_whole_though_another_deletes_its_files_meanwhile(tmp_path, monkeypatch):
    def unlink_twice(*arguments, **options):
        unlink(*arguments, **options)
        unlink(*arguments, **options)

    (tree := tmp_path / "tree").mkdir()
    for name in "abc":
        (tree / name).touch()
    unlink = os.unlink
    monkeypatch.setattr(os, "unlink", unlink_twice)

    remove_tree(tree)

    assert not tree.exists()
    remove_tree(tree)
