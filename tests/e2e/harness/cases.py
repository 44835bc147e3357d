"""For tests whose cases differ by runtime, where not every pairing is worth its cost."""

import pytest


def on_gvisor(*values, marks=()):
    """A case whose first value is the runtime."""
    return pytest.param("gvisor", *values, marks=[pytest.mark.gvisor, *marks])


slow_on_gvisor = pytest.mark.parametrize("runtime", ["process", on_gvisor(marks=[pytest.mark.slow])])
"""In place of the fixture `runtime`, where another quick test has the sandbox's part."""
