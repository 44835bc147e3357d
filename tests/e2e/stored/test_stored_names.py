"""A class or a field may be renamed, but what a release has stored is still found under the names that it gave."""

import pytest

from berth.agent.machine.entries import Entry
from berth.kinds.catalog import any_row
from tests.e2e.stored.names import names_of
from tests.e2e.stored.releases import RELEASES, stored_names


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.version)
def test_every_tag_field_and_value_that_a_release_stored_is_still_read(release, tmp_path):
    then = stored_names(release, tmp_path / "release")

    assert "0<type=ActorRecord>.latest.snapshot.id" in then
    assert sorted(then - names_of(any_row(), Entry)) == []
