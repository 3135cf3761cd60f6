"""Small tools for arrays and their indices."""

import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

type Array = Any  # NumPy or JAX: code that takes this has one body for both
type Tree = Any

NO_ROWS = np.zeros(0, np.int64)
HOST_PLATFORMS = {"cpu"}


def shares_host_memory(device: Any) -> bool:
    return device.platform in HOST_PLATFORMS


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


def groups_as_met(labels: np.ndarray, ranks: np.ndarray | None = None) -> list[tuple[int, Any]]:
    """`groups`, by their first places or the `ranks` there. Threads that load the same things then differ in order."""
    found, rank = list(groups(labels)), int if ranks is None else ranks.item
    return found if len(found) < 2 else sorted(found, key=lambda group: rank(group[1].item(0)))  # type: ignore[operator]


def distinct(rows: np.ndarray, each: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """`np.unique(piece, return_inverse=True)` for each piece of `each` rows, in a fraction of its time."""
    whole = len(rows) - len(rows) % each
    pieces = rows[:whole].reshape(-1, min(each, max(1, whole)))
    order = (pieces.argsort() + np.arange(len(pieces))[:, None] * pieces.shape[1]).ravel()
    ids, places = rows[order].reshape(pieces.shape), np.empty(pieces.shape, np.intp)
    places.ravel()[order] = np.tile(np.arange(pieces.shape[1]), len(pieces))
    repeats = (ids[:, 1:] == ids[:, :-1]).any(axis=1).tolist()
    found = [
        np.unique(piece, return_inverse=True) if again else pair
        for piece, again, *pair in zip(pieces, repeats, ids, places)
    ]
    return found + [np.unique(rows[whole:], return_inverse=True)] * (whole < len(rows))  # type: ignore[return-value]


def offsets(lengths: Any) -> np.ndarray:
    """Where each of `lengths` starts when they lie end to end, then their total."""
    result = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=result[1:])
    return result


def counts_within(lengths: np.ndarray, dtype: Any = np.int64) -> np.ndarray:
    """0, 1, ... up to each of `lengths`, end to end."""
    starts = offsets(lengths)
    counts = np.arange(starts[-1], dtype=dtype)
    counts -= np.repeat(starts[:-1].astype(dtype), lengths)
    return counts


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


def spans(stop: int, step: int, start: int = 0) -> Iterator[np.ndarray]:
    """`np.arange(start, stop)`, in pieces of `step`."""
    return (np.arange(first, min(first + step, stop)) for first in range(start, stop, step))


def locate(starts: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The part that holds each row, given the parts' `offsets`, and the row's place in it."""
    if len(starts) == 2:
        return np.zeros(len(rows), np.intp), rows
    parts = starts.searchsorted(rows, "right") - 1
    return parts, rows - starts[parts]


def overlaps(starts: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Each part that holds some of the rows from `start` to `stop`, with where they start and stop in it."""
    for part in range(int(starts.searchsorted(start, "right")) - 1, int(starts.searchsorted(stop))):
        first, last = starts[part : part + 2].tolist()
        if first < last:
            yield part, max(start, first) - first, min(stop, last) - first


def objects(values: Any) -> np.ndarray:
    """A flat array of Python objects, whatever their shapes."""
    return np.fromiter(values, object, len(values))


def as_numpy(value: Any) -> np.ndarray:
    return from_torch(value) if hasattr(value, "requires_grad") and hasattr(value, "numpy") else np.asarray(value)


def from_torch(tensor: Any) -> np.ndarray:
    """A tensor's own memory, also if it has gradients or a dtype such as bfloat16, which PyTorch will not hand over."""
    try:
        return tensor.numpy()
    except (RuntimeError, TypeError):
        tensor, name = tensor.detach(), str(tensor.dtype).removeprefix("torch.")
    if name.startswith(("bfloat", "float8")) and hasattr(jnp, name):
        return tensor.view(getattr(sys.modules["torch"], f"int{8 * tensor.itemsize}")).numpy().view(getattr(jnp, name))
    return tensor.numpy()


def raw(array: np.ndarray) -> memoryview:
    """An array's bytes in C order: its own memory, if it is contiguous."""
    return np.ascontiguousarray(array).ravel().view(np.uint8).data


def leaf_names(tree: Tree, root: str = "data") -> list[str]:
    return [root + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def leaf_name(structure: Any, index: int, root: str = "data") -> str:
    return leaf_names(structure.unflatten(range(structure.num_leaves)), root)[index]
