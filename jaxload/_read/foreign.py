"""Sources that are not ours, and what users' code returns."""

import math
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree, distinct
from jaxload._read.source import Source, objects, own, take_rows

_FEW_IDS = 128  # HDF5 takes quadratic time to select more
_BYTES_FOR_AN_ID = 2**13  # what it reads in the time that it takes to select one
_LONGEST_SLICE = 8 * 2**20  # bytes


class Foreign(Source):
    """A user's source, which is promised one batch's ids, sorted and unique."""

    bulk = lends = False

    def __init__(self, source: Any) -> None:
        self.source, self.name = source, f"A source ({type(source).__name__})"
        self.length = len(source) if hasattr(source, "__len__") else source.shape[0]

    def __len__(self) -> int:
        return self.length

    def take(self, rows: np.ndarray) -> Tree:
        ids, places = distinct(rows)
        leaves, structure = flat_batch(self.read(ids), len(ids), self.name)
        return structure.unflatten(own([take_rows(leaf, places) for leaf in leaves]))

    def read(self, ids: np.ndarray) -> Tree:
        return self.source[ids]


class ForeignArray(Foreign):
    """Another library's array. One read may serve many batches, and then decodes each chunk only once."""

    bulk = True


class Tensor(ForeignArray):
    def take(self, rows: np.ndarray) -> Tree:
        return np.asarray(self.source[rows])  # PyTorch may move its memory, so no view of it is kept


class Hdf5(ForeignArray):
    def read(self, ids: np.ndarray) -> Tree:
        dataset = self.source
        if not len(ids):
            return dataset[:0]
        value_bytes = _BYTES_FOR_AN_ID if dataset.dtype.hasobject else dataset.dtype.itemsize
        row_bytes = math.prod(dataset.shape[1:]) * value_bytes
        chunk = dataset.chunks[0] if dataset.chunks else 1

        def read(piece: np.ndarray) -> np.ndarray:
            first, stop = piece.item(0), piece.item(-1) + 1
            close = (stop - first) * row_bytes <= min(len(piece) * _BYTES_FOR_AN_ID, _LONGEST_SLICE)
            if close and dataset.chunks:  # a chunk that nobody asked for may be damaged
                close = (np.diff(piece // chunk) <= 1).all()
            return dataset[first:stop][piece - first] if close else dataset[piece]

        # Pieces end where chunks do, so that none is decoded twice.
        cuts = np.unique(ids.searchsorted(ids[::_FEW_IDS] // chunk * chunk))[1:]
        parts = list(map(read, np.split(ids, cuts)))
        return np.concatenate(parts, dtype=parts[0].dtype) if len(cuts) else parts[0]


def foreign(source: Any) -> Source:
    """A subclass may read in a way of its own, so it counts as the user's."""
    kind = type(source)
    known = {("h5py", "Dataset"): Hdf5, ("zarr", "Array"): ForeignArray, ("torch", "Tensor"): Tensor}
    return known.get((kind.__module__.partition(".")[0], kind.__name__), Foreign)(source)


def is_values(node: Any) -> bool:
    """Whether a list in what a user's code returns holds values, as opposed to being a pytree of arrays."""
    return isinstance(node, list) and (not node or isinstance(node[0], int | float | str | bytes | list | np.generic))


def flat_batch(tree: Tree, count: int, maker: str) -> tuple[list[np.ndarray], Any]:
    """What a user's code returned for `count` rows: its leaves as NumPy arrays, and its structure."""
    leaves, structure = jax.tree.flatten(tree, is_values)
    leaves = [leaf if type(leaf) is np.ndarray else _column(leaf) for leaf in leaves]
    if {leaf.shape[:1] for leaf in leaves} != {(count,)}:
        shapes = [leaf.shape for leaf in leaves]
        raise ValueError(
            f"{maker} was asked for {count} rows and must return arrays of that length, but their shapes are "
            f"{shapes!s:.200}. For a dataset that reads one row at a time, use jaxload.from_rows; for a table, "
            "jaxload.from_arrow; for ragged rows, return a list of lists or an array of objects."
        )
    return leaves, structure


def _column(leaf: Any) -> np.ndarray:
    if isinstance(leaf, list) and leaf and isinstance(leaf[0], str | bytes | list):
        return objects(as_ragged(leaf) if isinstance(leaf[0], list) else leaf)
    return np.asarray(leaf)


def as_ragged(rows: Any) -> list[np.ndarray]:
    """Each row as an array. An empty list has no dtype of its own, so it takes its neighbours'."""
    arrays = [np.asarray(row) for row in rows]
    dtype = next((array.dtype for array in arrays if array.size), np.int64)
    return [array.astype(dtype) if isinstance(row, list) and not row else array for row, array in zip(rows, arrays)]
