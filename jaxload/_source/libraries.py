"""Other libraries' arrays."""

import functools
import itertools
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxload._arrays import Tree, from_torch
from jaxload._buffers import PIECE_BYTES, empty
from jaxload._faults import StorageError
from jaxload._hints import Hints
from jaxload._source.chunked import Chunked
from jaxload._source.deflated import Deflated
from jaxload._source.reader import Reader
from jaxload._source.spec import column_spec
from jaxload._storage.budget import disk_left, memory_budget
from jaxload._take import take_rows

# A chunk is worth keeping if it has many rows, or several and is slow to decode.
_MANY_ROWS, _SEVERAL_ROWS, _SLOW_BYTES = 64, 4, 2**14
_FEW_IDS = 128  # HDF5 takes quadratic time to select more
_FEW_LINES = 512  # in a row, along its last axis
_SLICE_BYTES = 2**13  # what HDF5 reads in the time that it takes to select a row


class _Slabs(Chunked):
    """An array in slices of `rows` rows. `like` has none."""

    def __init__(self, array: "Zarr", rows: int, like: np.ndarray) -> None:
        sizes = np.diff(np.arange(0, len(array), rows), append=len(array))
        super().__init__(sizes, sizes * math.prod(like.shape[1:]) * like.itemsize, like)
        self._array = weakref.proxy(array)  # these are kept under a weak key, which is that array

    def load(self, chunk: int, hints: Hints) -> Tree:
        start, stop = self.chunk_starts[chunk : chunk + 2].tolist()
        if len(rows := self._array.slab(start, stop, hints)) < stop - start:
            raise _shrunk(len(self))
        return rows


class Zarr(Reader):
    """An array that is safe on threads, and may be stored in chunks. An iterator keeps those that it can."""

    stays_home = laborious = True

    def __init__(self, array: Any) -> None:
        self._array = array

    def __len__(self) -> int:
        return self._array.shape[0]

    @functools.cached_property
    def spec(self) -> Tree:
        return column_spec(np.asarray(self._array[: int(np.dtype(getattr(self._array, "dtype", None)).kind == "O")]))

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        if not len(rows):
            return np.asarray(self._array[:0])
        slabs = None if hints.sweep is None else self._slabs_for(hints)
        # In stored order, only a chunk that outlasts the read is needed again.
        if slabs is not None and (hints.block != 0 or slabs.chunk_starts[1] > len(rows)):
            return slabs.read(rows, hints)
        ids, firsts, places = np.unique(rows, return_index=True, return_inverse=True)
        result: Any = None
        for part, values in self._pieces(ids, hints):
            result = empty((len(rows), *values.shape[1:]), values.dtype) if result is None else result
            result[firsts[part]] = values
        return result if len(ids) == len(rows) else take_rows(result, firsts[places])

    def _pieces(self, ids: np.ndarray, hints: Hints) -> Iterator[tuple[slice, np.ndarray]]:
        """Parts of the sorted `ids`, with their rows."""
        yield slice(None), np.asarray(self._array[ids])

    def slab(self, start: int, stop: int, hints: Hints) -> np.ndarray:
        """Consecutive rows, as far as the array has them."""
        return np.asarray(self._array[start:stop])

    def _slabs_for(self, hints: Hints) -> _Slabs | None:
        """Each iterator has its own, since the array may be written to before the next."""
        try:
            return hints.threads.kept[self]
        except KeyError:
            return hints.threads.kept.setdefault(self, self._new_slabs(hints))

    def _new_slabs(self, hints: Hints) -> _Slabs | None:
        """None unless the chunks hold values of one size, are worth keeping, and fit the budgets."""
        try:
            chunk = (self._array.chunks or (1,))[0]
        except NotImplementedError:  # Zarr's chunks may differ in size
            return None
        if chunk < _SEVERAL_ROWS or (like := np.asarray(self._array[:0])).dtype.hasobject:
            return None
        row_bytes = math.prod(like.shape[1:]) * like.itemsize
        worthwhile = chunk >= _MANY_ROWS or chunk * row_bytes >= _SLOW_BYTES
        on_disk = len(self) * row_bytes * hints.reach if hints.block is None else 0
        fits = 0 < chunk * row_bytes <= memory_budget() and on_disk <= disk_left()
        return _Slabs(self, chunk, like) if worthwhile and fits else None

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        with self.threads() as threads:
            return [self.slab(start, stop, Hints(threads))]


class Tensor(Zarr):
    """A PyTorch tensor. PyTorch may move its memory, so no view of it is kept."""

    laborious = False

    @functools.cached_property
    def spec(self) -> Tree:
        return column_spec(self.slab(0, 0, None))

    def slab(self, start: int, stop: int, hints: Hints | None) -> np.ndarray:
        return from_torch(self._array[start:stop].cpu())

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        if self._array.is_cpu:
            return take_rows(from_torch(self._array), rows, hints)
        return from_torch(self._array[rows].cpu())


class Hdf5(Zarr):
    """An h5py dataset."""

    takes_turns = True  # h5py has one lock for all files

    def __init__(self, array: Any) -> None:
        self._array, self.returns_views = array, array.dtype.hasobject  # a row that is asked for twice is one object

    def _pieces(self, ids: np.ndarray, hints: Hints) -> Iterator[tuple[slice, np.ndarray]]:
        dataset, shape = self._array, self._array.shape
        row_bytes = max(1, math.prod(shape[1:]) * (_SLICE_BYTES if self.returns_views else dataset.dtype.itemsize))
        # HDF5 copies a list of ids value by value from chunks, and otherwise line by line. Slices have no such cost.
        by_slices = dataset.chunks or math.prod(shape[1:-1]) > _FEW_LINES
        cuts = _slices(ids, row_bytes, dataset.chunks) if by_slices else range(_FEW_IDS, len(ids), _FEW_IDS)
        for part in itertools.starmap(slice, itertools.pairwise([0, *cuts, len(ids)])):
            first, stop, count = ids.item(part.start), ids.item(part.stop - 1) + 1, part.stop - part.start
            if stop - first == count:
                yield part, dataset[first:stop]
            elif (stop - first) * row_bytes <= count * _SLICE_BYTES or (by_slices and not _sparse(count, stop - first)):
                yield part, dataset[first:stop][ids[part] - first]
            else:
                yield part, dataset[ids[part]]


class GzipHdf5(Hdf5):
    """An h5py dataset that `is_deflated`."""

    takes_turns = False

    def __init__(self, array: Any) -> None:
        self._array, self._deflated, self._first_length = array, Deflated(array), array.shape[0]

    def slab(self, start: int, stop: int, hints: Hints) -> np.ndarray:
        return self._deflated.rows(np.arange(start, min(stop, len(self))), hints.threads)

    def _pieces(self, ids: np.ndarray, hints: Hints) -> Iterator[tuple[slice, np.ndarray]]:
        if ids[-1] >= len(self):  # its chunk may still be there
            raise _shrunk(self._first_length)
        yield slice(None), self._deflated.rows(ids, hints.threads)


def _shrunk(rows: int) -> StorageError:
    return StorageError(f"An HDF5 or Zarr array had {rows} rows, and has lost some since. Make a new iterator.")


def _sparse(count: int, rows: int) -> bool:
    """Whether so few of some rows are wanted that a list of their ids beats a slice, even in chunks."""
    return count <= _FEW_IDS and count * _FEW_IDS < rows


def _slices(ids: np.ndarray, row_bytes: int, chunks: tuple[int, ...] | None) -> list[int]:
    """Where to cut `ids`, so that no slice decodes a chunk again, or one that nobody asked for: it may be damaged."""
    chunk = chunks[0] if chunks else 1
    apart, near = np.diff(ids // chunk), (np.diff(ids) - 1) * row_bytes <= _SLICE_BYTES
    longest = min(chunk * math.ceil(PIECE_BYTES / (chunk * row_bytes)), max(1, memory_budget() // row_bytes))
    joined = ((apart == 0) | (near & (apart == 1))) & (np.diff(ids // longest) == 0)
    return (np.flatnonzero(~joined) + 1).tolist()
