"""The interface of everything that rows are read from."""

import abc
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree, row_ids
from jaxload._buffers import empty

NO_ROWS = np.zeros(0, np.int64)
_PIECE_BYTES = 2**19
_MUTABLE = np.ndarray, list


class Source(abc.ABC):
    """Rows that can be read by id. `source[ids]` takes an integer, a slice or an array of any shape."""

    bulk = True
    """Whether several batches may be read in one call, and `take(NO_ROWS)` shows the leaves. Users' code is not."""

    lends = True
    """Whether the ragged rows that `take` gives may be shared with the source."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def take(self, rows: np.ndarray) -> Tree:
        """Fresh NumPy arrays for flat, valid int64 ids, which may repeat. Ragged rows may be views: see `own`."""

    def runs(self, starts: np.ndarray, length: int) -> Tree:
        """`length` consecutive rows from each of `starts`."""
        return reshape_rows(self.take((starts[:, None] + np.arange(length)).ravel()), (len(starts), length))

    def lengths(self) -> np.ndarray | None:
        """The length of each row of the first leaf, if that is known without reading them."""
        return None

    def __getitem__(self, rows: Any) -> Tree:
        if isinstance(rows, slice | int | np.integer):
            rows = range(len(self))[rows]
        ids = row_ids("Rows", rows, len(self))
        return jax.tree.map(lambda leaf: leaf[()], reshape_rows(own(self.take(ids.ravel())), ids.shape))

    def __repr__(self) -> str:
        return f"<jaxload source of {len(self)} rows>"


def reshape_rows(tree: Tree, shape: tuple[int, ...]) -> Tree:
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), tree)


def take_rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`array[rows]` for valid ids."""
    if array.dtype.hasobject or not array.size:
        return array[rows]
    result, flags = empty(rows.shape + array.shape[1:], array.dtype), array.flags
    if flags.c_contiguous and flags.aligned:
        return array.take(rows, 0, result, "clip")
    # `take` would first copy the whole array, and one large `array[rows]` would fault in fresh pages.
    step = max(1, _PIECE_BYTES // max(1, result[:1].nbytes))
    for at in range(0, len(rows), step):
        result[at : at + step] = array[rows[at : at + step]]
    return result


def raw(array: np.ndarray) -> memoryview:
    """An array's bytes in C order: its own memory, if it is contiguous."""
    return np.ascontiguousarray(array).ravel().view(np.uint8).data


def objects(values: Any) -> np.ndarray:
    """A flat array of Python objects, whatever their shapes."""
    return np.fromiter(values, object, len(values))


def own(tree: Tree) -> Tree:
    """Replace the ragged rows of a fresh `tree` by copies, so that nothing in it is shared with a source."""
    for leaf in jax.tree.leaves(tree):
        if type(leaf) is np.ndarray and leaf.dtype.kind == "O" and leaf.size and type(leaf.flat[0]) is not str:
            rows = [row.copy() if isinstance(row, _MUTABLE) else row for row in leaf.ravel().tolist()]
            leaf[...] = objects(rows).reshape(leaf.shape)
    return tree


def size_in_bytes(leaf: np.ndarray) -> int:
    """With an estimate, from a few rows, of what an array of objects refers to."""
    if leaf.dtype.kind != "O" or not leaf.size:
        return leaf.nbytes
    sample = leaf.ravel()[:: max(1, leaf.size // 8)].tolist()
    sizes = [len(row) if isinstance(row, (str, bytes, list)) else getattr(row, "nbytes", 0) for row in sample]
    return leaf.nbytes + sum(sizes) * leaf.size // len(sample)


def leaf_names(tree: Tree, root: str = "data") -> list[str]:
    return [root + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def leaf_name(structure: Any, index: int, root: str = "data") -> str:
    return leaf_names(structure.unflatten(range(structure.num_leaves)), root)[index]
