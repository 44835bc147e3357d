"""The framing of a Connect stream: a byte of flags, four of length, and a message. It does no I/O."""

from berth.model.errors import Invalid

MAX_MESSAGE_BYTES = 16 * 2**20
END_OF_STREAM = 2

_HEAD_BYTES = 5
_COMPRESSED = 1


def envelope(message: bytes, flags: int = 0) -> bytes:
    return bytes([flags]) + len(message).to_bytes(4) + message


class Unpacker:
    """For a client's stream. It refuses a bad envelope by its head, and so never holds more than one message."""

    def __init__(self) -> None:
        self._data = bytearray()

    def feed(self, data: bytes) -> None:
        self._data += data

    def take(self) -> bytes | None:
        """The next message, if all of it has been fed."""
        if len(self._data) < _HEAD_BYTES:
            return None
        flags, length = self._data[0], int.from_bytes(self._data[1:_HEAD_BYTES])
        if flags == _COMPRESSED:
            raise Invalid("A message is compressed, which Berth does not support. Send it as it is.")
        if flags:
            raise Invalid(f"A message has the flags {flags}, and a request's have none. Is it a Connect stream?")
        if length > MAX_MESSAGE_BYTES:
            raise Invalid(f"A message has {length:,} bytes, and the limit is {MAX_MESSAGE_BYTES >> 20} MiB.")
        if len(self._data) < (end := _HEAD_BYTES + length):
            return None
        message = bytes(self._data[_HEAD_BYTES:end])
        del self._data[:end]
        return message

    def finish(self) -> None:
        """Once the stream has ended, and all of its messages have been taken."""
        if self._data:
            raise Invalid("The request ends in the middle of a message.")
