"""Every name that a type's JSON can hold: tags, fields and the values of enums, each by its path.

`python names.py MODULE:TYPE...` prints them, with whichever release of Berth is on the path.
"""

import sys
from pkgutil import resolve_name

from msgspec import inspect


def names_in(shape, path="", within=()):
    match shape:
        case inspect.StructType() if shape.cls not in within:
            path += f"<{shape.tag_field}={shape.tag}>" if shape.tag else ""
            for index, field in enumerate(shape.fields):
                yield (inner := f"{path}.{index if shape.array_like else field.encode_name}")
                yield from names_in(field.type, inner, (*within, shape.cls))
        case inspect.NamedTupleType():
            for index, field in enumerate(shape.fields):
                yield from names_in(field.type, f"{path}.{index}", within)
        case inspect.EnumType():
            yield from (f"{path}={member.value}" for member in shape.cls)
        case inspect.UnionType():
            for each in shape.types:
                yield from names_in(each, path, within)
        case inspect.CollectionType():
            yield from names_in(shape.item_type, path, within)
        case inspect.DictType():
            yield from names_in(shape.value_type, path, within)
        case inspect.Metadata():
            yield from names_in(shape.type, path, within)


def names_of(*types):
    return {name for index, each in enumerate(types) for name in names_in(inspect.type_info(each), str(index))}


if __name__ == "__main__":
    print(*sorted(names_of(*map(resolve_name, sys.argv[1:]))), sep="\n")
