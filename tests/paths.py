"""Where tests find what lies outside `tests/`."""

from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
EXAMPLES = REPOSITORY / "examples"
SHARED = REPOSITORY.parent / "shared"
"""Other projects' example files. A plain clone lacks them, and the tests that read them skip."""
