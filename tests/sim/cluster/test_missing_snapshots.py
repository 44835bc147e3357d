"""What is shown of an image whose layer the snapshot store lacks."""

from berth.core.records.images import ImageRecord, ImageVersion
from berth.core.records.objects import SnapshotRef
from berth.core.status.views import view_record
from berth.core.workloads.images import versions
from berth.model.api.status import Reason
from berth.model.attempts import RestoreNeeds
from berth.model.images import BuiltImage
from berth.model.runtimes import RuntimeName
from berth.model.spec.cluster_objects import Image
from berth.model.spec.manifests import Metadata
from berth.snapshots.local import SnapshotFolder


def test_an_image_says_that_its_layer_is_missing(berth, tmp_path):
    (folder := SnapshotFolder(tmp_path)).begin("layer")
    snapshot = folder.commit("layer", RestoreNeeds(runtime=RuntimeName.GVISOR))
    layer = SnapshotRef(snapshot=snapshot, revision="", nodes=[], stored=True, taken_at=0)
    image = ImageRecord(manifest=Image(metadata=Metadata(name="web")), uid="web", created_at=0, version="v")
    built, cluster = BuiltImage(version="v", base="host", layer="layer"), berth.server.cluster
    versions(cluster)["v"] = ImageVersion(id="v", image=image.key, built=built, made_at=0, layer=layer)
    assert view_record(cluster, image).status.reason is None

    cluster.files.missing.add("layer")

    assert view_record(cluster, image).status.reason is Reason.SNAPSHOT_MISSING
    del versions(cluster)["v"]
