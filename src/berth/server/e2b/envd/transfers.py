"""`/files`: downloads and uploads, streamed. The dashboard has this origin too, so no browser may render a download."""

import json
import posixpath
import re
from collections.abc import AsyncIterable
from contextlib import aclosing
from urllib.parse import quote

from aiohttp import BodyPartReader, MultipartReader, web
from aiohttp.http import HttpProcessingError

from berth.model.errors import Invalid
from berth.server import turns
from berth.server.api import bodies
from berth.server.api.responses import BYTES, json_response, send_stream
from berth.server.e2b.envd.caller import Caller, as_text, explained
from berth.server.e2b.envd.filesystem import METADATA_PREFIX
from berth.server.e2b.sandbox import Sandbox
from berth.server.e2b.wire import Refused, unsupported
from berth.server.operations.actors import files
from berth.server.operations.base import Chunks, Context

MAX_PARTS = 10_000

_METADATA_HEADER = "x-metadata-"
_NEVER_RENDERED = {"X-Content-Type-Options": "nosniff", "Content-Security-Policy": "sandbox; default-src 'none'"}
_PARAMETER = re.compile(r';\s*([^\s;=]+)=(?:"((?:[^"\\]|\\.)*)"|([^;]*))')
_ESCAPED = re.compile(r'\\(["\\])')
_BAD_FORM = (ValueError, AssertionError, RuntimeError, web.RequestPayloadError, HttpProcessingError)
"""What aiohttp's reader of multipart bodies raises."""


async def download(context: Context, sandbox: Sandbox, http: web.Request) -> web.StreamResponse:
    caller = Caller(sandbox, http.query.get("username"))
    path = caller.path(http.query.get("path"))
    disposition = f"attachment; filename*=UTF-8''{quote(posixpath.basename(path), errors='replace')}"
    status, headers = 200, {**_NEVER_RENDERED, "Content-Disposition": disposition, "Accept-Ranges": "bytes"}
    async with explained(caller):
        if (wanted := _range(http)) is None:
            chunks = files.read_file(*caller.at, path=path, **caller.rights)
        else:
            entry = await files.describe_file(*caller.at, path=path, **caller.rights)
            if entry.resolved:
                entry = await files.describe_file(*caller.at, path=entry.resolved.path, **caller.rights)
            if not (part := range(max(entry.size, 0))[wanted]):
                raise Refused(416, f"The range lies outside the file, which has {entry.size} bytes.")
            status, headers["Content-Range"] = 206, f"bytes {part[0]}-{part[-1]}/{entry.size}"
            chunks = files.read_range(*caller.at, path=path, offset=part[0], length=len(part), **caller.rights)
        return await send_stream(http, chunks, BYTES, lambda: None, status=status, headers=headers)


def _range(http: web.Request) -> slice | None:
    """HTTP lets a server answer any other than one plain range with the whole file."""
    try:
        return http.http_range if "Range" in http.headers and "If-Range" not in http.headers else None
    except ValueError:
        return None


async def upload(context: Context, sandbox: Sandbox, http: web.Request) -> web.StreamResponse:
    caller, path = Caller(sandbox, http.query.get("username")), http.query.get("path")
    if (encoding := http.headers.get("Content-Encoding", "identity").lower()) not in ("identity", "gzip"):
        raise unsupported(f'the encoding "{encoding[:40]}" for an upload')
    headers = ((name.lower(), value) for name, value in http.headers.items())
    metadata = {name.removeprefix(_METADATA_HEADER): it for name, it in headers if name.startswith(_METADATA_HEADER)}
    async with explained(caller):
        if http.content_type == "multipart/form-data":
            async with bodies.form(http) as form:
                return json_response(await _write_parts(caller, form, path, metadata))
        if http.content_type != BYTES:
            raise Invalid(f"An upload is multipart/form-data or {BYTES}, and not {http.content_type[:80]}.")
        async with aclosing(bodies.chunks(http)) as body:
            return json_response([await _write(caller, path, body, metadata)])


async def _write_parts(
    caller: Caller, form: MultipartReader, path: str | None, metadata: dict[str, str]
) -> list[object]:
    """`path` outranks a part's own file name. After an error, the files before it stay."""
    written: dict[str, object] = {}
    try:
        for _ in range(MAX_PARTS + 1):
            if (part := await form.next()) is None:
                if not written:
                    raise Invalid('The form has no part named "file".')
                return list(written.values())
            if not isinstance(part, BodyPartReader):
                raise unsupported("a form within a form")
            if (named := _parameters(part.headers.get("Content-Disposition", ""))).get("name") != "file":
                continue
            if (place := caller.path(given := path or named.get("filename"))) in written:
                raise Invalid(f'The form has two files for "{given}". Only the first was written.')
            async with aclosing(_chunks(part)) as content:
                written[place] = await _write(caller, given, content, metadata)
    except _BAD_FORM as error:
        raise bodies.unreadable(error) from None
    raise Refused(413, f"The form has more than {MAX_PARTS:,} parts. Send the rest in another.")


def _parameters(disposition: str) -> dict[str, str]:
    """aiohttp would take the slash off the start of a file name, which here is a path."""
    found = _PARAMETER.findall(disposition)
    return {name.lower(): _ESCAPED.sub(r"\1", quoted) or plain.strip() for name, quoted, plain in found}


async def _chunks(part: BodyPartReader) -> Chunks:
    while not part.at_eof():
        yield bytes(await part.read_chunk(bodies.CHUNK_BYTES))
        await turns.pace()


async def _write(caller: Caller, path: str | None, data: AsyncIterable[bytes], metadata: dict[str, str]) -> object:
    if not path:
        raise Invalid("The upload names no file. Give `path`.")
    attributes = json.dumps({METADATA_PREFIX + name: value for name, value in metadata.items()}) if metadata else None
    written = await files.write_file(*caller.at, data, path=caller.path(path), attributes=attributes, **caller.rights)
    place = as_text(written.path or "")
    entry = {"name": posixpath.basename(place), "path": place, "type": "file"}
    return {**entry, "metadata": metadata} if metadata else entry
