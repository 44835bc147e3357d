"""Which ACME server to ask, which only whoever starts the server can say."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class AcmeSettings:
    directory: str
    authorities: Path | None = None
    """Those that its own certificate is checked against, in place of the public ones."""
    contact: str | None = None
