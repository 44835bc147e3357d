from tests.unit.server.rig import rig  # noqa: F401 (a fixture)
