"""Which of a site's prefixes a path has.

The program gets the path as it was sent, and programs differ in how they read one. So a path is read here both as
strictly and as loosely as any does, and is refused unless the two lead to the same place.
"""

import re
from collections.abc import Iterable
from urllib.parse import unquote_to_bytes

from berth.model.link.sites import SitePath
from berth.router.errors import HttpError

_AMBIGUOUS = 'The path has a segment "." or "..", or where it leads depends on how it is decoded.'
_UNUSUAL = re.compile(rb"[%\\;#]|/[./]")
_SEPARATOR = re.compile(rb"[/\\]")


class Prefixes:
    def __init__(self, paths: Iterable[SitePath]) -> None:
        by_prefix = {path.prefix.encode().removesuffix(b"/") + b"/": path for path in paths}
        self._longest_first = sorted(by_prefix.items(), key=lambda pair: -len(pair[0]))
        self._only = by_prefix.get(b"/") if len(by_prefix) == 1 else None

    def match(self, target: bytes) -> SitePath | None:
        """Raises `HttpError` for a path that could be taken for another prefix's."""
        if self._only:
            return self._only
        found = self._longest(path := target.partition(b"?")[0])
        if _UNUSUAL.search(path):
            segments = [each.partition(b";")[0] for each in _SEPARATOR.split(unquote_to_bytes(path))]
            loose = b"".join(b"/" + each for each in segments if each)
            if b"." in segments or b".." in segments or b"#" in path or self._longest(loose) is not found:
                raise HttpError(400, "BadRequest", _AMBIGUOUS)
        return found

    def _longest(self, path: bytes) -> SitePath | None:
        path += b"/"
        return next((its for prefix, its in self._longest_first if path.startswith(prefix)), None)
