"""Memory for batches."""

import collections
import ctypes
import math
import threading
import weakref
from collections.abc import Callable

import numpy as np

from jaxload._process import process_wide

_SMALL = 2**14  # bytes below which a copy costs less than aligning
RECYCLED = 2**18  # bytes from which a block is worth using again
_MOST_IDLE = 128 * 2**20
PREFETCH_BYTES = 128 * 2**20
PIECE_BYTES = 2**21  # for a temporary copy: a smaller one keeps asking for the GIL, and a larger one for fresh pages

Empty = Callable[[tuple[int, ...], np.dtype], np.ndarray]


class Pool:
    """Blocks of memory that come back once nothing refers to them. Up to `most_idle` bytes wait to be used again."""

    def __init__(self, most_idle: int) -> None:
        self._idle: collections.deque[np.ndarray] = collections.deque()  # oldest first
        self._most_idle, self._lock = most_idle, threading.Lock()

    def find(self, size: int) -> np.ndarray | None:
        with self._lock:
            for index in reversed(range(len(self._idle))):  # the latest is the likeliest to be in the processor's cache
                if size <= len(block := self._idle[index]) < size * 1.5:
                    del self._idle[index]
                    return block
        return None

    def lend(self, block: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        lease = np.frombuffer(block.data, np.uint8)  # views of it refer to it, not to `block`
        weakref.finalize(lease, self._release, block).atexit = False
        return np.ndarray(shape, dtype, lease)

    def clear(self) -> None:
        with self._lock:
            self._idle.clear()

    def _release(self, block: np.ndarray) -> None:
        # The garbage collector may call this on a thread that holds the lock. Then the block is simply freed.
        if self._lock.acquire(blocking=False):
            try:
                self._idle.append(block)
                while sum(map(len, self._idle)) > self._most_idle:
                    self._idle.popleft()
            finally:
                self._lock.release()


_pool = process_wide(lambda: Pool(_MOST_IDLE))


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`np.empty`, aligned so that JAX's CPU devices can adopt it without a copy.

    Large blocks are used again once nothing refers to them, since a fresh page costs more to touch than to fill.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALL or dtype.hasobject:
        return np.empty(shape, dtype)
    if not RECYCLED <= size <= _MOST_IDLE:
        return np.ndarray(shape, dtype, _aligned(size))
    block = _pool().find(size)
    return _pool().lend(_aligned(size) if block is None else block, shape, dtype)


def cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`array.astype(dtype, copy=False)`, into such memory."""
    if array.dtype == dtype:
        return array
    result = empty(array.shape, dtype)
    np.copyto(result, array, "unsafe")
    return result


def _aligned(size: int) -> np.ndarray:
    memory = np.empty(size + 64, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % 64  # `memory.ctypes` is far slower
    return memory[start : start + size]
