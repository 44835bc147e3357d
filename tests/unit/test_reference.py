"""The generated pages of the manual are up to date, and explain every field of a manifest."""

import os
import re
import subprocess
import sys

import pytest

from tests.manual import ROOT

SELF_EXPLANATORY = {
    *("name", "labels", "nodeSelector", "tolerations", "taints", "capacity", "ready", "restart", "role", "type"),
    *("host", "container", "readOnly", "timeout", "timeZone"),
}
"""Fields that a reader who knows Kubernetes understands from their names and types."""


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    """Generated for a user whose settings and terminal must leave no trace in it."""
    folder = tmp_path_factory.mktemp("reference")
    settings = {"BERTH_TIMEOUT_FACTOR": "7", "BERTH_LOG_LEVEL": "debug", "HOME": str(folder), "COLUMNS": "40"}
    subprocess.run([sys.executable, "-m", "docs.generate", folder], cwd=ROOT, env=os.environ | settings, check=True)
    return folder


@pytest.mark.parametrize("page", ["api.md", "cli.md", "manifests.md"])
def test_a_generated_page_is_up_to_date(generated, page):
    assert (ROOT / "docs/reference" / page).read_text() == (generated / page).read_text(), "Run `make docs`."


def undescribed(page):
    """Each field that has no meaning in its row, and that its section mentions nowhere else."""
    for section in page.split("\n### "):
        for field in re.findall(r"^\| `(\w+)` \|.*\| +\|$", section, re.MULTILINE):
            if section.count(f"`{field}`") == 1:
                yield field


def test_every_field_has_a_description_unless_its_name_explains_it(generated):
    assert set(undescribed((generated / "manifests.md").read_text())) == SELF_EXPLANATORY
