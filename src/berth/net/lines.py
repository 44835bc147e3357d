"""Cutting a stream into lines, where the sender is not trusted to end one."""

from berth.model.errors import BerthError


class Lines:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._rest = max_bytes, bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """Those that this completes."""
        *whole, rest = data.split(b"\n")
        if whole:
            whole[0], self._rest = bytes(self._rest) + whole[0], bytearray()
        self._rest += rest
        if len(self._rest) > self._max_bytes:
            raise BerthError(f"A line of the answer is longer than {self._max_bytes >> 20} MiB, which none should be.")
        return whole
