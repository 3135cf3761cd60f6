"""Memory for batches."""

import collections
import ctypes
import math
import threading
import weakref

import numpy as np

from jaxload._process import process_wide

_SMALL = 2**14  # bytes below which a copy costs less than aligning
_RECYCLED = 2**18
_MOST_IDLE = 128 * 2**20
PIECE_BYTES = 2**21  # for a temporary copy: a smaller one keeps asking for the GIL, and a larger one for fresh pages

_pool = process_wide(lambda: (collections.deque[np.ndarray](), threading.Lock()))  # idle blocks, oldest first


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`np.empty`, aligned so that JAX's CPU devices can adopt it without a copy.

    Large blocks are used again once nothing refers to them, since a fresh page costs more to touch than to fill.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALL or dtype.hasobject:
        return np.empty(shape, dtype)
    if not _RECYCLED <= size <= _MOST_IDLE:
        return np.ndarray(shape, dtype, _aligned(size))
    memory = _reuse(size)
    lease = np.frombuffer(memory.data, np.uint8)  # views of it refer to it, not to `memory`
    weakref.finalize(lease, _release, memory).atexit = False
    return np.ndarray(shape, dtype, lease)


def cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`array.astype(dtype, copy=False)`, into such memory."""
    if array.dtype == dtype:
        return array
    result = empty(array.shape, dtype)
    np.copyto(result, array, "unsafe")
    return result


def take_rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`array[rows]` for valid ids, into such memory."""
    if array.dtype.hasobject or not array.size:
        return array[rows]
    result, flags = empty(rows.shape + array.shape[1:], array.dtype), array.flags
    if flags.c_contiguous and flags.aligned:
        return array.take(rows, 0, result, "clip")
    # `take` would first copy the whole array, and one large `array[rows]` would fault in fresh pages.
    step = max(1, PIECE_BYTES // max(1, result[:1].nbytes))
    for at in range(0, len(rows), step):
        result[at : at + step] = array[rows[at : at + step]]
    return result


def _aligned(size: int) -> np.ndarray:
    memory = np.empty(size + 64, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % 64  # `memory.ctypes` is far slower
    return memory[start : start + size]


def _reuse(size: int) -> np.ndarray:
    idle, lock = _pool()
    with lock:
        for index in reversed(range(len(idle))):  # the latest is the likeliest to be in the processor's cache
            if size <= len(memory := idle[index]) < size * 1.5:
                del idle[index]
                return memory
    return _aligned(size)


def _release(memory: np.ndarray) -> None:
    # The garbage collector may call this on a thread that holds the lock. Then the block is simply freed.
    idle, lock = _pool()
    if lock.acquire(blocking=False):
        try:
            idle.append(memory)
            while sum(map(len, idle)) > _MOST_IDLE:
                idle.popleft()
        finally:
            lock.release()
