"""Checks the shape of a Secret without ever quoting it, so that the general reader finds no value to quote.

A slip in the punctuation turns a part of a value into a key: `{password: ab,cd}` has the key `cd`. So an entry
at fault is named by its position, from which the file reader finds its line.
"""

from berth.model.errors import FieldPath, Invalid
from berth.model.spec.cluster_objects import Config, Secret
from berth.validation.rules import DATA_KEY, DATA_KEY_RULE, Raw, Rules
from berth.validation.wording import NOT_TEXT

_FIELDS = ("apiVersion", "kind", "metadata", "spec")
_SHAPE = "Write `spec: {data: {KEY: VALUE}}`."


def check_secret(document: dict[str, object]) -> dict[str, object]:
    _check_fields(document, _FIELDS, ())
    if not isinstance(document.get("metadata"), dict | None):
        raise Invalid("expected a map. Write `metadata: {name: NAME}`.", path=("metadata",))
    spec = _map(document.get("spec"), ("spec",))
    if "keys" in spec:
        cause = "this is a Secret as `berth get` shows it, without its values, and applying it would erase them"
        raise Invalid(f"{cause}. Leave this document out, or give the values. {_SHAPE}", path=("spec", "keys"))
    _check_fields(spec, ("data",), ("spec",))
    for position, (key, value) in enumerate(_map(spec.get("data"), ("spec", "data")).items()):
        if problem := _problem(key, value):
            raise Invalid(problem, path=("spec", "data", position))
    return document


def _map(value: object, path: FieldPath) -> dict[str, object]:
    """A Secret that is empty by accident would replace a full one, so even `data` must be there."""
    if not isinstance(value, dict):
        raise Invalid(f"{'this field is missing' if value is None else 'expected a map'}. {_SHAPE}", path=path)
    return value


def _check_fields(entries: dict[str, object], known: tuple[str, ...], path: FieldPath) -> None:
    for position, key in enumerate(entries):
        if key not in known:
            raise Invalid(f"a Secret has no such field. {_SHAPE} Check the indentation.", path=(*path, position))


def _problem(key: object, value: object) -> str | None:
    if value is None:
        return 'this entry has no value. Put every value in quotes, and write "" for an empty one.'
    if not DATA_KEY.fullmatch(str(key)):
        return f"this entry's key is not valid. {DATA_KEY_RULE}"
    if not isinstance(value, str | int | float):
        return "this entry's value is not text. Put it in quotes."
    if NOT_TEXT.search(str(value)):
        return "this entry's value has a character that cannot be part of a text. Encode it, in Base64 for one."
    return None


MANIFESTS = (Config, Secret)
RULES: Rules = {Raw(Secret): check_secret}
