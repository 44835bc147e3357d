"""For tests whose cases differ by runtime, where not every pairing is worth its cost."""

import pytest


def on_gvisor(*values, marks=()):
    """A case whose first value is the runtime."""
    return pytest.param("gvisor", *values, marks=[pytest.mark.gvisor, *marks])
