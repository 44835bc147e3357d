"""The host names that Routes claim and Quotas give."""

import re

from berth.model.errors import FieldPath, Invalid
from berth.validation.wording import quoted

MAX_HOST_CHARS = 253

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_HOST = re.compile(rf"(?:\*\.)?(?:{_LABEL}\.)+(?=[a-z]){_LABEL}")


def checked_host(text: str, path: FieldPath) -> str:
    host = text.lower().removesuffix(".")
    if len(host) > MAX_HOST_CHARS or not (text.isascii() and _HOST.fullmatch(host)):
        mend = "Write one such as shop.example.com or *.apps.example.com, in ASCII, with no scheme or port."
        raise Invalid(f"{quoted(text)} is not a host name of two labels or more. {mend}", path=path)
    if host.endswith(".berth"):
        raise Invalid('names under "berth" are those of the server and the nodes. Choose another.', path=path)
    return host
