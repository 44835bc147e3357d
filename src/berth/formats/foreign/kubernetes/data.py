"""ConfigMaps, Secrets and Namespaces, and what a Pod may learn of the first two."""

import base64
import json
from contextlib import suppress

from berth.formats.foreign.context import Converted
from berth.formats.foreign.cursor import Cursor
from berth.formats.foreign.kubernetes.metadata import Siblings, identify
from berth.validation.rules import DATA_KEY, DATA_KEY_RULE

_LOGINS = ".dockerconfigjson"


def read_config_map(document: Cursor, siblings: Siblings) -> Converted:
    identity = identify(document, siblings)
    document["binaryData"].warn("a Config holds only text, so these reach only Pods that are applied with it.")
    return identity.converted("Config", {"data": document["data"].text_map()})


def read_secret(document: Cursor, siblings: Siblings) -> Converted:
    identity = identify(document, siblings)
    if document["type"].text("") == "kubernetes.io/service-account-token":
        document["type"].refuse("Berth has no service accounts to fill this in. Make a token with `berth token`.")
    values = _secret_values(document)
    if _LOGINS in values:
        values = _login(values[_LOGINS], document["type"]) | values
    return identity.converted("Secret", {"data": values})


def read_namespace(document: Cursor, siblings: Siblings) -> None:
    """A namespace exists by being named. Its labels serve the queues' selectors."""
    identify(document, siblings)
    document["spec"].skip()
    enforced = document["metadata"]["labels"]["pod-security.kubernetes.io/enforce"]
    enforced.warn("Berth does not screen Pods by namespace. What a token may ask for is set by `berth token`.")


def contents(siblings: Siblings, source: str, name: str, namespace: str) -> dict[str, str | None] | None:
    """The keys of a `config` or a `secret`, if it is among the documents. Binary entries have their base64."""
    if source == "config" and (found := siblings.find("ConfigMap", name, namespace)):
        return dict.fromkeys(found["data"].entries(), None) | found["binaryData"].text_map()
    if found := siblings.find(source.title(), name, namespace):
        return dict.fromkeys(found["spec"]["data"].entries() if found["spec"] else _secret_values(found))
    return None


def _secret_values(document: Cursor) -> dict[str, str]:
    values = {}
    for field in ("data", "stringData"):
        for key, entry in document[field].entries().items():
            # A slip in the punctuation turns a part of a value into a key, so a doubtful one is not shown.
            if not DATA_KEY.fullmatch(key):
                document[field].refuse(f"an entry's key is not valid. {DATA_KEY_RULE}")
            if not entry:
                document[field].refuse('an entry has no value. Put every value in quotes, and write "" for none.')
            values[key] = _decoded(entry) if field == "data" else entry.text()
    return values


def _decoded(entry: Cursor) -> str:
    try:
        raw = base64.b64decode("".join(entry.text().split()), validate=True)
    except ValueError:
        entry.refuse('this value is not base64. Encode it, or move it to "stringData".')
    try:
        return raw.decode()
    except UnicodeDecodeError:
        entry.refuse('a Secret in Berth holds only text. Move the base64 to "stringData", for the program to decode.')


def _login(text: str, field: Cursor) -> dict[str, str]:
    """The keys that `registrySecret` looks for."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        (login,) = json.loads(text)["auths"].values()
        if "username" in login:
            return {"username": str(login["username"]), "password": str(login["password"])}
        username, password = base64.b64decode(login["auth"]).decode().split(":", 1)
        return {"username": username, "password": password}
    field.warn("to pull images with it, it must hold the login of exactly one registry.")
    return {}
