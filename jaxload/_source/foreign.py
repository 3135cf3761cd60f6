"""Sources that are not jaxload's: users' own, and other libraries' arrays."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxload._arrays import Tree, distinct
from jaxload._hints import Hints
from jaxload._source.batches import batch_spec
from jaxload._source.computed import Code, Computed, slices, turn
from jaxload._source.reader import Reader
from jaxload._source.source import Source
from jaxload._source.spec import column_spec
from jaxload._take import take_rows
from jaxload._threads import Threads, users_lock

_FEW_IDS = 128  # HDF5 takes quadratic time to select more
_BYTES_FOR_AN_ID = 2**13  # what it reads in the time that it takes to select one
_LONGEST_SLICE = 8 * 2**20  # bytes


class Indexable(Computed):
    """A user's object with `len` and `[ids]`, which is promised one batch's ids, sorted and unique."""

    remedy = "For sizes that differ, return a list of arrays."

    def __init__(self, source: Any) -> None:
        super().__init__()
        self._source, self._name = source, f"A source ({type(source).__name__})"
        self.takes_turns = not (isinstance(source, Source) and source.thread_safe)
        with users_lock():
            self._length = len(source) if hasattr(source, "__len__") else source.shape[0]

    def __len__(self) -> int:
        return self._length

    def describe(self, rows: np.ndarray, hints: Hints) -> Tree:
        with turn(hints):
            return batch_spec(self._source[(ids := np.unique(rows))], len(ids), self._name)

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        columns = self.columns(rows, hints)
        for index, (ids, places) in enumerate(distinct(rows, hints.batch)):
            with turn(hints):
                columns.put_batch(index * hints.batch, len(ids), self._source[ids], self._name, places)
        return columns.batch

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return Code(self._source, opaque=True), start, stop


class Subclassed(Indexable):
    """A user's subclass of `Source`."""

    @functools.cached_property
    def spec(self) -> Tree:
        with turn(Hints(Threads(0), exclusive=not self._source.thread_safe)):
            return self._source.spec

    def describe(self, rows: np.ndarray, hints: Hints) -> Tree:
        with turn(hints):
            return batch_spec(self._source.take(rows.copy()), len(rows), self._name)

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        columns = self.columns(rows, hints)
        hints = hints._replace(exclusive=False, batch=len(rows) + 1) if self._source.thread_safe else hints
        for part in slices(len(rows), hints.batch):
            with turn(hints):
                columns.put_batch(part.start, len(rows[part]), self._source.take(rows[part].copy()), self._name)
        return columns.batch

    def origin(self, row: int) -> str:
        return self._source.origin(int(row))

    @functools.cached_property
    def has_files(self) -> bool:
        return type(self._source).origin is not Source.origin

    @property
    def paths(self) -> list[str]:
        return list(getattr(self._source, "paths", ()))


class Zarr(Reader):
    """Another library's array that is safe on threads. One read serves many batches, and decodes each chunk once."""

    stays_home = True

    def __init__(self, array: Any) -> None:
        self._array = array

    def __len__(self) -> int:
        return self._array.shape[0]

    @functools.cached_property
    def spec(self) -> Tree:
        return column_spec(np.asarray(self._array[: int(np.dtype(getattr(self._array, "dtype", None)).kind == "O")]))

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        ids, places = np.unique(rows, return_inverse=True)
        return take_rows(self._sorted(ids) if len(ids) else np.asarray(self._array[:0]), places)

    def _sorted(self, ids: np.ndarray) -> np.ndarray:
        return np.asarray(self._array[ids])

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return [np.asarray(self._array[start:stop])]


class Tensor(Zarr):
    """A PyTorch tensor. PyTorch may move its memory, so no view of it is kept."""

    @functools.cached_property
    def spec(self) -> Tree:
        return column_spec(np.asarray(self._array[:0]))

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        if self._array.is_cpu:
            return take_rows(np.asarray(self._array), rows, hints)
        return np.asarray(self._array[rows].cpu())


class Hdf5(Zarr):
    """An h5py dataset."""

    def __init__(self, array: Any) -> None:
        self._array, self.returns_views = array, array.dtype.hasobject  # a row that is asked for twice is one object

    def _sorted(self, ids: np.ndarray) -> np.ndarray:
        dataset = self._array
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


def foreign(source: Any) -> Reader:
    """A subclass of a library's array may read in a way of its own, so it counts as the user's."""
    kind = type(source)
    known: dict[Any, Any] = {("h5py", "Dataset"): Hdf5, ("zarr", "Array"): Zarr, ("torch", "Tensor"): Tensor}
    own = Subclassed if isinstance(source, Source) else Indexable
    return known.get((kind.__module__.partition(".")[0], kind.__name__), own)(source)
