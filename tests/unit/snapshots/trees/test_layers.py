"""A layer, written from what a sandbox says and laid over its base, is what the sandbox had, and never more."""

import copy
import random
import shutil
import stat
from pathlib import PurePosixPath

import pytest
from msgspec.structs import replace

from berth.agent.runtimes.gvisor.bundle.root import Root
from berth.agent.runtimes.gvisor.images import layered
from berth.agent.runtimes.gvisor.images.store import Image
from berth.snapshots.chunks import packs
from berth.snapshots.trees import index, reading, restoring
from berth.snapshots.trees.index import INDEX, Entry
from berth.snapshots.trees.layers import BadLayer, Changed, Earlier, LayerWriter, Unchanged

# A tree is a dict, in which bytes are a file's contents, and text is a link's target.


def entry(depth, name, node, **changes):
    kind = {dict: stat.S_IFDIR, bytes: stat.S_IFREG, str: stat.S_IFLNK}[type(node)]
    size, target = len(node) * (kind == stat.S_IFREG), node.encode() if kind == stat.S_IFLNK else b""
    return replace(Entry(depth, name.encode(), kind | 0o755, 0, 0, 0, size, 0, None, False, target), **changes)


def said(node, before, base, depth=0, name=""):
    if node == before and depth:
        yield Unchanged(depth, name.encode())
    elif isinstance(node, dict):
        before, base = (each if isinstance(each, dict) else {} for each in (before, base))
        yield Changed(entry(depth, name, node), [each.encode() for each in base])
        for child in sorted(node):
            yield from said(node[child], before.get(child), base.get(child), depth + 1, child)
    else:
        yield Changed(entry(depth, name, node), has_data=isinstance(node, bytes))
        yield from [node] * isinstance(node, bytes)


def store(folder, items, earlier=None):
    """The folder gets every pack that the layer needs."""
    folder.mkdir()
    with LayerWriter(folder, "default", earlier) as writer:
        writer.add(items)
        manifest = writer.finish("layer")
    for name in (name for name in manifest.files if not (folder / name).exists()):
        (folder / name).hardlink_to(earlier.its_index.with_name(name))
    return Earlier(manifest, reading.extract_index(folder, folder)[1], folder / INDEX)


def unpack(layer):
    (target := layer.its_index.with_name("files")).mkdir()
    records = reading.checked(index.records(layer.its_index))
    stream = reading.with_data(records, layer.head, lambda pack: packs.read_chunks(target.with_name(pack)))
    restoring.write(stream, target, whiteouts=True)
    return target


def make(path, node):
    if isinstance(node, dict):
        path.mkdir()
        for name, child in node.items():
            make(path / name, child)
    else:
        path.write_bytes(node) if isinstance(node, bytes) else path.symlink_to(node)
    return path


def tree_at(path):
    if path.is_symlink():
        return str(path.readlink())
    return {each.name: tree_at(each) for each in path.iterdir()} if path.is_dir() else path.read_bytes()


@pytest.mark.parametrize("seed", range(30))
def test_after_any_steps_the_layer_over_its_base_is_the_sandboxs_tree(tmp_path, seed):
    rng, outside = random.Random(seed), make(tmp_path / "outside", {"a": b"the host's"})

    def changed(tree, times):
        tree = copy.deepcopy(tree)
        for _ in range(times):
            folder = tree
            while isinstance(folder.get(name := rng.choice("abc")), dict) and rng.random() < 0.8:
                folder = folder[name]
            folder[name] = rng.choice([{}, {}, rng.randbytes(9), str(outside), str(outside / "a"), None])
            if folder[name] is None:
                del folder[name]
        return tree

    tree = base = changed({}, 30)
    layer = None
    for step in range(4):
        before, tree = tree, changed(tree, 5)
        layer = store(tmp_path / f"step{step}", said(tree, before, base), layer)

    files, lower = unpack(layer), make(tmp_path / "base", base)
    shutil.copytree(lower, merged := tmp_path / "merged", symlinks=True)
    layered.copy_over(files, merged)
    assert tree_at(merged) == tree
    assert tree_at(outside) == {"a": b"the host's"}

    image = layered.with_layer(
        Image(digest="d", host_paths={"/": str(lower)}, environment={}, working_folder="/"), files
    )
    root = Root(make(tmp_path / "own", {}), image)
    for names in ([a, b, c][:depth] for a in "abc" for b in "abc" for c in "abc" for depth in (1, 2, 3)):
        node = tree
        for name in names:
            node = node.get(name) if isinstance(node, dict) else None
        found = root.file(PurePosixPath("/", *names))
        assert (found and found.read_bytes()) == (node if isinstance(node, bytes) else None)


TOP = Changed(entry(0, "", {}))


@pytest.mark.parametrize(
    "items",
    [
        [],
        [Changed(entry(0, "", "/"))],
        [TOP, TOP],
        [TOP, Changed(entry(1, "..", {}))],
        [TOP, Changed(entry(1, "a/b", {}))],
        [TOP, Changed(entry(1, "a", "/etc")), Changed(entry(2, "b", {}))],
        [TOP, Changed(entry(1, "a", "/etc")), Changed(entry(1, "a", {}))],
        [TOP, Unchanged(1, b"a"), Changed(entry(2, "b", {}))],
        [TOP, Changed(entry(1, "a", b"", mode=stat.S_IFCHR))],
        [TOP, Changed(entry(1, "a", b"", mode=stat.S_IFBLK | 0o666))],
        [TOP, Changed(entry(1, "a", b"", uid=-1))],
        [TOP, Changed(entry(1, "a", b"", inode=7, linked=True))],
        [TOP, Changed(entry(1, "a", b"xx"), has_data=True), b"x"],
        [TOP, Changed(entry(1, "a", b"", size_bytes=1 << 50), has_data=True)],
        [TOP, *(Changed(entry(depth, "a", {})) for depth in range(1, 300))],
    ],
)
def test_what_is_no_harmless_tree_is_refused(tmp_path, items):
    with pytest.raises(BadLayer):
        store(tmp_path / "layer", items)


def test_a_file_loses_its_set_id_bits_and_attributes_and_keeps_its_other_names(tmp_path):
    file = entry(1, "a", b"x", mode=stat.S_IFREG | 0o6755, inode=7, linked=True, xattrs=((b"user.x", b""),))
    layer = store(tmp_path / "layer", [TOP, Changed(file, has_data=True), b"x", Changed(replace(file, name=b"b"))])
    assert not any(each.xattrs for each in reading.entries(layer.its_index))
    status = (unpack(layer) / "b").stat()
    assert (stat.S_IMODE(status.st_mode), status.st_nlink, status.st_size) == (0o755, 2, 1)
