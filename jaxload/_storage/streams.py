"""Remote files as streams, for libraries that seek and read."""

import bisect
import contextlib
import io
import operator
import os
import weakref
from collections.abc import Callable, Iterable
from typing import IO, Any

import numpy as np

from jaxload._process import process_wide
from jaxload._storage.joining import joined

FETCH_BYTES = 4 * 2**20  # a piece
_AHEAD, _AHEAD_IN_ALL = 4, 16  # pieces for one stream, and for all that are open to share
_GAP = 2**13  # bytes

type Reply = Callable[[], bytes]  # waits for a request that is under way
type Ask = Callable[[int, int], Reply]  # a server that ignores the start and stop gives the whole file

_reading = process_wide(lambda: weakref.WeakSet["InPieces"]())


def early(ask: Ask, start: int, stop: int) -> Reply:
    """Ask before the bytes are needed. By then, an outage may be over, or a fork may have left the request behind."""
    reply, process = ask(start, stop), os.getpid()

    def wait() -> bytes:
        with contextlib.suppress(OSError):
            if process == os.getpid():
                return reply()
        return ask(start, stop)()

    return wait


def expect(stream: IO[bytes], spans: Iterable[tuple[int, int]]) -> None:
    """Say what will be read next from an open file. If it is remote, that takes one wait in place of many."""
    if isinstance(raw := getattr(stream, "raw", None), Stream):
        raw.expect(spans)


class Stream(io.RawIOBase):
    """Asks for just what is read, unless it was told to `expect` that."""

    def __init__(self, size: int, ask: Ask) -> None:
        self._size, self._ask, self._position = size, ask, 0
        self._parts: list[tuple[int, bytes]] = []  # starts, rising, and the bytes there

    def expect(self, spans: Iterable[tuple[int, int]]) -> None:
        """Fetch these spans all at once, and near neighbours as one, in place of any that were expected before."""
        if self._parts and len(self._parts[0][1]) == self._size:
            return
        starts, stops = np.array(list(spans), np.int64).reshape(-1, 2).clip(0, self._size).T
        _, begins, ends, _ = joined(0 * starts, starts, stops, _GAP)
        replies = [(start, self._ask(start, stop)) for start, stop in zip(begins.tolist(), ends.tolist())]
        self._parts = [(0 if len(data := reply()) == self._size else start, data) for start, reply in replies]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._size)
        if start >= stop:
            return 0
        place = bisect.bisect_right(self._parts, start, key=operator.itemgetter(0))
        first, data = self._parts[place - 1] if place else (start, b"")
        if stop > first + len(data):
            first, data = self._fetch(start, stop)
            if len(data) == self._size:
                first, self._parts = 0, [(0, data)]
        part = memoryview(data)[start - first : stop - first]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _fetch(self, start: int, stop: int) -> tuple[int, bytes]:
        """Bytes that include these, and where they begin."""
        return start, self._ask(start, stop)()


class InPieces(Stream):
    """Asks for whole pieces. While it is read in order, it asks for some ahead."""

    def __init__(self, size: int, ask: Ask) -> None:
        super().__init__(size, ask)
        self._asked: dict[int, Reply] = {}
        self._expected = -1
        _reading().add(self)

    def readinto(self, buffer: Any) -> int:
        return super().readinto(memoryview(buffer)[: FETCH_BYTES - self._position % FETCH_BYTES])

    def _fetch(self, start: int, stop: int) -> tuple[int, bytes]:
        start -= start % FETCH_BYTES
        ahead = min(_AHEAD, _AHEAD_IN_ALL // max(1, len(_reading()))) if start == self._expected else 0
        later, self._expected = range(start + FETCH_BYTES, self._size, FETCH_BYTES), start + FETCH_BYTES
        reply = self._asked.get(start) or self._ask(*self._piece(start))
        self._asked = {at: each for at, each in self._asked.items() if at in later}
        self._asked |= {at: early(self._ask, *self._piece(at)) for at in later[:ahead] if at not in self._asked}
        self._parts = [(start, reply())]
        return self._parts[0]

    def _piece(self, start: int) -> tuple[int, int]:
        return start, min(start + FETCH_BYTES, self._size)

    def close(self) -> None:
        _reading().discard(self)
        self._parts, self._asked = [], {}
        super().close()
