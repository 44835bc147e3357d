"""Reads a volume's stored copy for a user, from either sort of archive. It fetches only the packs that are needed."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Container
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from berth.model.attempts import Snapshot
from berth.model.errors import BerthError, Unavailable
from berth.snapshots import transfer_format
from berth.snapshots.archive import Archive
from berth.snapshots.chunks import packs
from berth.snapshots.local import Damaged, Manifest, Missing
from berth.snapshots.trees import reading
from berth.snapshots.trees.index import INDEX, Head
from berth.snapshots.trees.views import EmptyTree, StoredTree, Tree
from berth.system.cancellation import in_thread

MAX_READERS = 4
"""Each may hold 100 MiB."""


class StoredTrees:
    def __init__(self) -> None:
        self._readers = 0

    @asynccontextmanager
    async def open(self, archive: Archive, copy: Snapshot | None) -> AsyncIterator[Tree]:
        """The tree is to be used in a thread."""
        if self._readers >= MAX_READERS:
            raise Unavailable(f"The server is reading {MAX_READERS} copies of volumes already. Try again shortly.")
        self._readers += 1
        try:
            with tempfile.TemporaryDirectory(prefix="berth-") as folder:
                yield await _tree(archive, copy, Path(folder)) if copy else EmptyTree()
        except Missing:
            raise Unavailable(f"{archive.title} no longer has the volume's copy. Try again.") from None
        except (Damaged, EOFError) as damage:
            raise BerthError(f"The volume's copy is damaged: {str(damage) or 'it is cut short'}.") from None
        except OSError as error:
            raise Unavailable(f"The server cannot read the volume's copy: {error}.") from None
        finally:
            self._readers -= 1


async def _tree(archive: Archive, copy: Snapshot, folder: Path) -> Tree:
    loop = asyncio.get_running_loop()

    def chunks(pack: str) -> bytes:
        try:
            asyncio.run_coroutine_threadsafe(fetch_files(archive, copy, [pack], folder), loop).result()
            return packs.read_chunks(folder / pack)
        except FileNotFoundError:  # It must not be taken for one of the tree's own.
            raise Missing from None
        finally:
            (folder / pack).unlink(missing_ok=True)

    _, head = await fetch_index(archive, copy, folder)
    return StoredTree(folder / INDEX, head, chunks)


async def fetch_index(archive: Archive, tree: Snapshot | str, folder: Path) -> tuple[Manifest, Head]:
    """To the file `INDEX` in this folder."""
    await fetch_files(archive, tree, (), folder)
    manifest = await fetch_files(archive, tree, packs.read_layout(folder / packs.LAYOUT).packs, folder)
    _, head = await in_thread(lambda: reading.extract_index(folder, folder))
    return manifest, head


async def fetch_files(archive: Archive, tree: Snapshot | str, wanted: Container[str], folder: Path) -> Manifest:
    """Its layout, and the packs that are wanted."""
    snapshot = tree if isinstance(tree, str) else tree.id
    stream = archive.get(snapshot, lambda manifest: {name for name in manifest.files if name not in wanted})
    async with aclosing(stream):
        head = await transfer_format.read_head(tree, read := transfer_format.reader(stream))
        await transfer_format.save_files(head, read, folder)
    return head.manifest
