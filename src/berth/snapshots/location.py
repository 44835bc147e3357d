"""Reading the value of `--snapshots`."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from berth.model.errors import Invalid

SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss", "adl")
_WITH_CONTAINER = ("abfs", "abfss")
"""These are written container@account."""


def parse_location(text: str) -> Path | str:
    """A folder, or an object store's URL. No error repeats the text, which may hold a password by mistake."""
    if "://" not in text:
        return Path(text).absolute()
    with suppress(ValueError):
        url = urlsplit(text)
        if url.scheme == "file" and url.netloc in ("", "localhost") and url.path:
            return Path(unquote(url.path))
        if url.scheme in SCHEMES and url.netloc:
            if url.query or url.fragment or ":" in url.netloc or ("@" in text and url.scheme not in _WITH_CONTAINER):
                raise Invalid(
                    "The URL of an object store names only a bucket and a prefix. "
                    "Put the endpoint and the credentials in the environment, as AWS_ENDPOINT_URL and the like."
                )
            return text.rstrip("/")
    raise Invalid(
        "Snapshots are kept in a folder or an object store. "
        "Write file:///path, s3://bucket/prefix, gs://bucket/prefix or az://container/prefix."
    )
