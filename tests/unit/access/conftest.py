from tests.unit.access.rig import rig  # noqa: F401 (a fixture)
