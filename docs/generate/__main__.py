"""`python -m docs.generate [FOLDER]`, which `make docs` runs."""

import os
import sys
from importlib import import_module
from pathlib import Path

PAGES = ("api", "cli", "manifests")
NOTICE = "<!-- Generated from the code by `make docs`. Do not edit. -->"


def main(folder: Path) -> None:
    # Berth reads this as it is imported, and it would change the defaults that the pages show.
    os.environ.pop("BERTH_TIMEOUT_FACTOR", None)
    for name in PAGES:
        blocks = import_module(f".{name}", __package__).render()
        (folder / f"{name}.md").write_text("\n\n".join(filter(None, (NOTICE, *blocks))) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "reference")
