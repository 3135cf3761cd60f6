"""Gathering rows on the host."""

import itertools
from typing import Any

import numpy as np

from jaxload._buffers import PIECE_BYTES, empty
from jaxload._hints import Hints
from jaxload._threads import Threads

SHARED_BYTES = 16 * 2**20  # so few larger batches are under way that they would leave most threads idle
_SHARE = 2 * 2**20
_FEW_THREADS = 3  # these are busy with a batch each
_FEW_CHANNELS = 4


def take_rows(array: np.ndarray, rows: np.ndarray, hints: Hints | None = None) -> np.ndarray:
    """`array[rows]` for valid ids, into memory for batches."""
    if array.dtype.hasobject or not array.size:
        return array.take(rows, 0) if array.flags.c_contiguous else array[rows]
    result = (hints.empty if hints else empty)(rows.shape + array.shape[1:], array.dtype)
    take_into(result, array, rows, hints.threads if hints else None)
    return result


def take_into(result: np.ndarray, array: np.ndarray, rows: np.ndarray, threads: Threads | None) -> None:
    """`result[:] = array[rows]` for valid ids. Idle `threads` help with a large result."""
    if threads and result.nbytes > SHARED_BYTES and threads.count > _FEW_THREADS:
        threads.map(lambda part: take_into(result[part], array, rows[part], None), _parts(result, _SHARE), slow=True)
    elif (flags := array.flags).c_contiguous and flags.aligned:
        array.take(rows, 0, result, "clip")
    else:  # `take` would first copy the whole array, and one large `array[rows]` would fault in fresh pages
        for part, channel in itertools.product(_parts(result, PIECE_BYTES), _channels(array)):
            result[part][channel] = array[channel][rows[part]]


def _channels(array: np.ndarray) -> list[Any]:
    """Indices that together cover `array`. NumPy is slow to copy a few values at a time, as in transposed images."""
    if array.ndim < 3 or array.shape[-1] > _FEW_CHANNELS or array.strides[-2] == array.shape[-1] * array.strides[-1]:
        return [...]
    return [(..., channel) for channel in range(array.shape[-1])]


def _parts(result: np.ndarray, size: int) -> list[slice]:
    step = max(1, size // max(1, result[:1].nbytes))
    return [slice(at, at + step) for at in range(0, len(result), step)]
