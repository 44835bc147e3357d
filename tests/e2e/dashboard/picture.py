"""Takes the picture in the README anew: `python -m tests.e2e.dashboard.picture`. It looks best with the font Inter."""

import random
import tempfile
from pathlib import Path

from tests.e2e.dashboard import scene
from tests.e2e.dashboard.browser import chromium
from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.manifests import job

PICTURE = Path(__file__).parents[3] / "docs" / "operations" / "dashboard.png"
VISITS = 36


def main():
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster, chromium() as browser:
        scene.build(cluster)
        cluster.apply(job("render", scene.SLEEP, count=2, resources={"example.com/gpu": "1"}))
        page = browser.new_page(viewport={"width": 1380, "height": 642}, device_scale_factor=1.25)
        page.goto(cluster.cli("ui", "--print").stdout.strip())
        for name in random.Random(1).choices(scene.ACTORS, k=VISITS):
            scene.visit(cluster, name)
            page.wait_for_timeout(400)
        page.wait_for_timeout(1500)
        page.screenshot(path=PICTURE)


if __name__ == "__main__":
    main()
