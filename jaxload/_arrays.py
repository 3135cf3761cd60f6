"""Small tools for arrays of integers."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = Any  # NumPy or JAX: code that takes this has one body for both
Tree: TypeAlias = Any


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any of `arrays` belongs to JAX, else NumPy."""
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, jax.Array):  # the second test alone is slow
            return jnp
    return np


def groups(labels: np.ndarray) -> Iterator[tuple[int, Any]]:
    """Each distinct label of a flat array, in rising order, with the places that hold it."""
    if not len(labels):
        return
    low, high = extremes(labels)
    if low == high:
        yield low, slice(None)
        return
    # NumPy sorts 16-bit numbers in linear time.
    places = np.argsort((labels - low).astype(np.uint16) if high - low < 2**16 else labels, kind="stable")
    ordered = labels[places]
    bounds = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(labels)]
    for index, label in enumerate(ordered[bounds[:-1]].tolist()):
        yield label, places[bounds[index] : bounds[index + 1]]


def distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique(rows, return_inverse=True)`, in a third of its time for a batch that repeats no row."""
    order = rows.argsort()
    ids, places = rows[order], np.empty_like(order)
    if np.count_nonzero(ids[1:] == ids[:-1]):
        return np.unique(rows, return_inverse=True)
    places[order] = np.arange(len(rows))
    return ids, places


def offsets(lengths: Any) -> np.ndarray:
    """Where each of `lengths` starts when they lie end to end, then their total."""
    result = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=result[1:])
    return result


def counts_within(lengths: np.ndarray) -> np.ndarray:
    """0, 1, ... up to each of `lengths`, end to end."""
    starts = offsets(lengths)
    return np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)


def extremes(array: np.ndarray) -> tuple[int, int]:
    if array.size < 2**10:  # a reduction takes longer to start
        return array.item(array.argmin()), array.item(array.argmax())
    return int(array.min()), int(array.max())


def row_ids(name: str, rows: Any, n: int) -> np.ndarray:
    """A user's row ids as int64, checked, since gathers clamp or wrap bad ids in silence."""
    ids = np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else np.asarray(rows)
    if ids.size:
        if ids.dtype.kind not in "iu":
            raise TypeError(f"{name} must be integer row ids, not {ids.dtype}. For a mask, use np.flatnonzero(mask).")
        for extreme in extremes(ids):
            if not 0 <= extreme < n:
                raise IndexError(f"{name} must be at least 0 and below the data's length, {n}; found {extreme}.")
    return ids.astype(np.int64, copy=False)
