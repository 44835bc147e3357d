from tests.unit.server.auth.rig import rig  # noqa: F401 (a fixture)
