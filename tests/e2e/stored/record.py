"""Adds what this release stores to the folders beside it: `python -m tests.e2e.stored.record`.

A `berth up` is given work of every kind and then loses power, so its journal and its live attempts are kept too.
The keys and the token belong to that cluster alone, which never listened off loopback. They protect nothing.
"""

import asyncio
import shutil
import sqlite3
import sys
import tempfile
from contextlib import aclosing, closing
from pathlib import Path
from unittest.mock import patch

from obstore.store import LocalStore

from berth.model.names import Kind
from berth.model.version import VERSION
from berth.server.auth.keyring import Keyring
from berth.snapshots import transfer_format
from berth.snapshots.archive import open_archive
from berth.snapshots.bucket import archive as bucket
from berth.snapshots.directory import SnapshotDirectory
from tests.e2e.harness.actors import Actor
from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.waiting import eventually

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[2] / "examples"
MANIFESTS = (EXAMPLES / "counter-process.yaml", EXAMPLES / "job.yaml", HERE / "applied.yaml")
BUILT = {Kind.IMAGE: "FROM host\nRUN echo built >/note\n"}
"""The kind that cannot be applied, and its Dockerfile."""

SEALING_KEY = b"only for tests, and is no secret"
KEY_NOTICE = "This key is only for tests, and is no secret.\n"
KEPT = ("secrets.key", "tls/ca.pem", "node/node.json", "node/membership.json", "node/cpus.json", "node/credential.json")
KEPT_BY_PATTERN = ("node/journal/*.json", "node/snapshots/.packed/[!.]*/*")


def work(cluster, release):
    """`test_upgrades.py` expects to find all this."""
    (release / "applied.yaml").write_text("---\n".join(path.read_text() for path in MANIFESTS))
    cluster.cli("apply", "-f", release / "applied.yaml", "--no-wait")
    cluster.wait("job", "hello", "Succeeded")
    cluster.wait("service", "idler", "Running")
    cluster.wait("stream", "ticks", "Running")
    for request in range(1, 4):
        assert Actor(cluster, "c1").request("GET", "/").json["count"] == request
        if request == 1:
            cluster.cli("actor", "snapshot", "c1", "first")
    cluster.cli("actor", "suspend", "c1", "--durable")
    cluster.cli("actor", "fork", "c1", "twin")
    (context := cluster.folder / "context").mkdir()
    (context / "Dockerfile").write_text(BUILT[Kind.IMAGE])
    cluster.cli("build", "-t", "noted", "--outbound", "deny", context)
    token = cluster.client.create_token("viewer", namespace="shop", name="only-for-tests")["token"]
    (release / "only-for-tests.token").write_text(f"{token}\n")
    eventually(lambda: not any(cluster.node.node_folder.glob("snapshots/*/origin.json")))  # All have been packed.
    cluster.cli("backup", release / "only-for-tests.backup")


def keep(folder, release):
    for path in (*(folder / name for name in KEPT), *(path for each in KEPT_BY_PATTERN for path in folder.glob(each))):
        copy = release / "data" / path.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(KEY_NOTICE.encode() * (path.suffix == ".pem") + path.read_bytes())
    with closing(sqlite3.connect(folder / "berth.db")) as database:
        (release / "berth.sql").write_text("\n".join([*database.iterdump(), ""]))


def bucket_of(release):
    """Its object store, with each object as a file."""
    keyring = Keyring((release / "data/secrets.key").read_bytes())
    with patch.object(bucket, "from_url", return_value=LocalStore(release / "bucket", mkdir=True)):
        return open_archive("s3://stored", keyring.key_for)


async def fill_bucket(release):
    snapshots, archive = SnapshotDirectory(release / "data/node/snapshots"), bucket_of(release)
    with patch.object(bucket, "PART_BYTES", 1):  # So that small snapshots have parts too.
        for manifest in map(snapshots.smallest, snapshots.ids()):
            async with aclosing(transfer_format.send(snapshots, transfer_format.Head.of(manifest, ()))) as chunks:
                await archive.put(manifest.snapshot, transfer_format.reader(chunks))


def record(release):
    with tempfile.TemporaryDirectory() as scratch, Cluster(Path(scratch)) as cluster:
        (folder := cluster.folder / "n1").mkdir(mode=0o700)
        (folder / "secrets.key").write_bytes(SEALING_KEY)
        node = cluster.up("--capacity", "cpu=2,memory=4Gi")
        draft = cluster.folder / "release"
        draft.mkdir()
        work(cluster, draft)
        node.lose_power()
        keep(folder, draft)
        asyncio.run(fill_bucket(draft))
        shutil.copytree(draft, release)


if __name__ == "__main__":
    if (HERE / VERSION).exists():
        sys.exit(f"{HERE / VERSION} exists. What a release has stored is never edited: raise the version first.")
    record(HERE / VERSION)
