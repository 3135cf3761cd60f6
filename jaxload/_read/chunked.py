"""Random access to data that can only be fetched and decoded a chunk at a time.

Under a global shuffle every batch touches many chunks, so each chunk is decoded once into a mapped temporary file.
An order that stays nearby needs only a few chunks at a time, and those are kept in memory.
"""

import contextvars
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxload._arrays import Tree, groups, offsets
from jaxload._buffers import empty
from jaxload._progress import progress
from jaxload._read.files import Scratch
from jaxload._read.ragged import Ragged
from jaxload._read.source import Source, take_rows
from jaxload._threads import ahead

MEMORY = 256 * 2**20
CHUNK_BYTES = 4 * 2**20  # for formats that let us choose
_LOADS_AT_ONCE = 4

Column = np.ndarray | Ragged


class Nearby(NamedTuple):
    """The reader's word that it dwells on about `rows` rows at a time during `sweep`. It never changes a value."""

    rows: int
    sweep: Any


NEARBY: contextvars.ContextVar[Nearby | None] = contextvars.ContextVar("nearby", default=None)


def take_column(column: Column, rows: np.ndarray) -> np.ndarray:
    return column.take(rows) if isinstance(column, Ragged) else take_rows(column, rows)


class Chunked(Source):
    """`load(i)` gives chunk i as a pytree of columns, like `template` but with `sizes[i]` rows."""

    def __init__(self, sizes: Sequence[int], load: Callable[[int], Tree], template: Tree) -> None:
        self._starts, self._load = offsets(sizes), load
        self._template, self._structure = jax.tree.flatten(template)
        self._lock = threading.Lock()
        self._spill: _Spill | None = None
        self._spilled = np.diff(self._starts) == 0
        self._recent: OrderedDict[int, list[Column]] = OrderedDict()
        self._held = 0
        self._sweep, self._loads = None, Counter[int]()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, rows: np.ndarray) -> Tree:
        if not (self._spill and self._spilled.all()):
            chunks = np.searchsorted(self._starts, rows, side="right") - 1
            if (nearby := NEARBY.get()) or not len(rows):
                return self._structure.unflatten(self._take_nearby(rows, chunks, nearby or Nearby(0, self._sweep)))
            with self._lock:
                for index, columns in self._fetch(np.unique(chunks[~self._spilled[chunks]]).tolist()):
                    self._store(index, columns)
        assert self._spill
        return self._structure.unflatten([take_column(column, rows) for column in self._spill.columns])

    def _take_nearby(self, rows: np.ndarray, chunks: np.ndarray, nearby: Nearby) -> list[np.ndarray]:
        like = [take_column(column, rows[:0]) for column in self._template]
        results = [empty((len(rows), *leaf.shape[1:]), leaf.dtype) for leaf in like]
        wanted = dict(groups(chunks))
        with self._lock:
            if nearby.sweep != self._sweep:
                self._sweep, self._loads = nearby.sweep, Counter()
            for index, columns in self._fetch([index for index in wanted if not self._spilled[index]]):
                places = wanted.pop(index)
                for result, column in zip(results, columns):
                    result[places] = take_column(column, rows[places] - self._starts[index])
                self._remember(index, columns, nearby)
        for places in wanted.values():
            assert self._spill
            for result, column in zip(results, self._spill.columns):
                result[places] = take_column(column, rows[places])
        return results

    def _fetch(self, indices: list[int]) -> Iterator[tuple[int, list[Column]]]:
        missing = [index for index in indices if index not in self._recent]
        yield from [(index, self._recent[index]) for index in indices if index in self._recent]
        with progress("Decoding", len(missing)) as advance:
            threads = _LOADS_AT_ONCE if len(missing) > 1 else 0
            for chunk, index in zip(ahead(self._load, missing, threads, _LOADS_AT_ONCE), missing):
                yield index, jax.tree.leaves(chunk)
                advance(1)

    def _remember(self, index: int, columns: list[Column], nearby: Nearby) -> None:
        if index in self._recent:
            return self._recent.move_to_end(index)
        self._loads[index] += 1
        if self._loads[index] > 2:  # two blocks may share a chunk; more means that this one will keep coming back
            return self._store(index, columns)
        size = sum(column.nbytes for column in columns)
        self._recent[index], self._held = columns, self._held + size
        budget = max(MEMORY, 3 * nearby.rows * size // len(columns[0]))
        while self._held > budget and len(self._recent) > 1:
            self._held -= sum(column.nbytes for column in self._recent.popitem(last=False)[1])

    def _store(self, index: int, columns: list[Column]) -> None:
        self._spill = self._spill or _Spill(self._template, len(self))
        self._spill.write(int(self._starts[index]), columns)
        self._spilled[index] = True
        self._held -= sum(column.nbytes for column in self._recent.pop(index, ()))


class _Spill:
    """Whole columns in a sparse file: a region for each array of known size, then ragged values as they come."""

    def __init__(self, template: list[Column], n: int) -> None:
        self._file, self._template, self._n = Scratch(), template, n
        sizes = [n * _row_bytes(array) for column in template for array in _fixed(column)]
        self._regions = offsets([-(-size // 64) * 64 for size in sizes]).tolist()
        self._file.reserve(self._regions[-1] + 64)
        self._map()

    def write(self, start: int, columns: list[Column]) -> None:
        regions = iter(self._regions)
        for column in columns:
            if isinstance(column, Ragged):
                place = self._file.write(column.values) // column.values.itemsize
                column = Ragged(column.kind, column.values, column.starts + place, column.shapes)
            for array in _fixed(column):
                self._file.write(array, next(regions) + start * _row_bytes(array))
        if self._file.size > self._mapped:
            self._map()

    def _map(self) -> None:
        memory, regions = self._file.map(), iter(self._regions)
        columns: list[Column] = []
        for like in self._template:
            arrays = [np.ndarray((self._n, *a.shape[1:]), a.dtype, memory, next(regions)) for a in _fixed(like)]
            if isinstance(like, Ragged):
                values = np.frombuffer(memory, like.values.dtype, len(memory) // like.values.itemsize)
                columns.append(Ragged(like.kind, values, *arrays))
            else:
                columns += arrays
        self.columns, self._mapped = columns, len(memory)


def _fixed(column: Column) -> list[np.ndarray]:
    return [column.starts, column.shapes] if isinstance(column, Ragged) else [column]


def _row_bytes(array: np.ndarray) -> int:
    return array.itemsize * int(np.prod(array.shape[1:]))
