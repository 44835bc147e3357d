"""The bounds on one apply, whether it comes from files or through the API."""

MAX_BYTES = 16 * 2**20
"""All the input together, and all its text once aliases are expanded."""

MAX_DOCUMENTS = 10_000

MAX_DOCUMENT_CHARS = 2**20
"""The text of one object, which is stored in one row and sent to nodes in one message."""

MAX_VALUES = 250_000
"""Keys, scalars, lists and maps in all the input together, an alias counting as all that it stands for."""

MAX_DEPTH = 32
