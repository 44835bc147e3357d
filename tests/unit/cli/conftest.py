import pytest

from berth.cli import run
from tests.unit.scripted_api import api

__all__ = ["api"]


@pytest.fixture
def berth(api, capsys):
    """Runs a command, and gives its exit code, stdout and stderr."""
    return lambda *arguments: (run(list(arguments)), *capsys.readouterr())
