"""Arrays that lie in files as plain bytes."""

import bisect
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxload._arrays import Tree, groups, locate, offsets, overlaps
from jaxload._buffers import PIECE_BYTES, empty
from jaxload._hints import Hints
from jaxload._source.chunked import too_large_to_shuffle
from jaxload._source.reader import Reader
from jaxload._source.spec import LeafSpec, exactly
from jaxload._storage.budget import disk_budget, memory_budget
from jaxload._storage.files import File
from jaxload._storage.listing import Listing
from jaxload._storage.ranges import Ranges
from jaxload._take import take_into


class InFiles(Reader):
    """A source with consecutive rows in each of some files: `counts[i]` in `files[i]`.

    Attributes:
        unit: What `origin` calls a row, and the number of a file's first.
    """

    unit = ("row", 0)

    def __init__(self, files: Sequence[File], counts: Sequence[int], listing: Listing | None) -> None:
        self.files, self.starts, self.text_order = files, offsets(counts), listing and listing.text_order()
        self.remote = any(file.remote for file in files)
        self._packed = self.stays_home = not all(file.seekable for file in files)  # so that each is unpacked only once

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def laborious(self) -> bool:  # type: ignore[override]
        return self._packed

    def origin(self, row: int) -> str:
        ((file, within, _),) = overlaps(self.starts, row := range(len(self))[row], row + 1)
        return f"{self.files[file].name}, {self.unit[0]} {within + self.unit[1]}"

    @property
    def paths(self) -> list[str]:
        return [file.path for file in self.files]

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return [self.spec, *((self.files[file], *span) for file, *span in overlaps(self.starts, start, stop))]

    def check_unpacking(self, sizes: Sequence[int], start: int, stop: int, hints: Hints) -> None:
        """`check`, for files whose contents have `sizes` bytes."""
        if hints.block is None and self.stays_home:
            packed = [file for file, _, _ in overlaps(self.starts, start, stop) if not self.files[file].seekable]
            if (needed := sum(sizes[file] for file in packed) * hints.reach) > max(disk_budget(), memory_budget()):
                raise too_large_to_shuffle(needed, int(np.diff(self.starts)[packed].max()), hints)


class Part(NamedTuple):
    """`rows` rows of `dtype`, in C order, from byte `offset` of a file."""

    file: File
    offset: int
    rows: int
    dtype: np.dtype


class StoredArray(InFiles):
    """Rows of one `shape`, in parts. They are served as `dtype`, whatever each part holds."""

    def __init__(
        self, parts: Sequence[Part], shape: tuple[int, ...], dtype: np.dtype, listing: Listing | None = None
    ) -> None:
        super().__init__([part.file for part in parts], [part.rows for part in parts], listing)
        self.spec = LeafSpec(shape, dtype)  # type: ignore[assignment]
        self._offsets = np.array([part.offset for part in parts], np.int64)
        self._dtypes = list(dict.fromkeys(part.dtype for part in parts))
        self._dtype_of = np.array([self._dtypes.index(part.dtype) for part in parts], np.int64)
        self._ranges = Ranges(self.files, max(1, math.prod(shape) * parts[0].dtype.itemsize))

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        parts = [part for part, _, _ in overlaps(self.starts, start, stop)]
        return *super().facts(start, stop), [
            (self._offsets.item(i), self._dtypes[self._dtype_of[i]].str) for i in parts
        ]

    def check(self, start: int, stop: int, hints: Hints) -> None:
        self.check_unpacking(
            np.diff(self.starts) * math.prod(self.spec.shape) * self._dtypes[0].itemsize, start, stop, hints
        )

    def read(self, rows: np.ndarray, hints: Hints) -> np.ndarray:
        return self._gather(*locate(self.starts, rows), 1, hints).reshape(len(rows), *self.spec.shape)

    def runs(self, starts: np.ndarray, length: int, hints: Hints) -> Tree:
        parts, within = locate(self.starts, starts)
        inside = len(self.files) == 1 or starts + length <= self.starts[parts + 1]
        if np.all(inside):
            return self._gather(parts, within, length, hints).reshape(len(starts), length, *self.spec.shape)
        result = empty((len(starts), length, *self.spec.shape), self.spec.dtype)
        result[inside] = self.runs(starts[inside], length, hints)
        result[~inside] = super().runs(starts[~inside], length, hints)
        return result

    def _gather(self, parts: np.ndarray, within: np.ndarray, length: int, hints: Hints) -> np.ndarray:
        each = math.prod(self.spec.shape)
        result = hints.empty((len(parts), length * each), self.spec.dtype)
        by_dtype: Any = groups(self._dtype_of[parts]) if len(self._dtypes) > 1 else [(0, slice(None))]
        for kind, mine in by_dtype if result.size else ():
            dtype, which = self._dtypes[kind], parts[mine]
            size = length * each * dtype.itemsize
            starts = self._offsets[which] + within[mine] * (each * dtype.itemsize)
            for memory, places, at in self._ranges.pieces(which, starts, np.full(len(starts), size), hints):
                self._copy(memory, at, dtype, result, places if isinstance(mine, slice) else mine[places], parts, hints)
        return result

    def _copy(
        self, memory: np.ndarray, at: np.ndarray, dtype: np.dtype, result: Any, places: Any, parts: Any, hints: Hints
    ) -> None:
        size, whole = result.shape[1] * dtype.itemsize, isinstance(places, slice)
        if not len(at):
            return
        if whole and dtype == result.dtype:  # rows that lie in step go straight into the batch
            first = int(at[0]) % size
            rows, rest = np.divmod(at - first, size)
            table = np.ndarray(((len(memory) - first) // size, size), np.uint8, memory, first)
            if not rest.any():
                take_into(result.view(np.uint8), table, rows, hints.threads)
                return
        items = np.ndarray((len(memory) - size + 1,), f"V{size}", memory, strides=(1,))
        step, safe = max(1, PIECE_BYTES // size), np.can_cast(dtype, result.dtype) and dtype.kind != "M"
        for start in range(0, len(at), step):
            values = items[at[start : start + step]].view(dtype).reshape(-1, result.shape[1])
            if not safe and (fitted := exactly(values, result.dtype)) is None:
                place = _misfit(values.ravel(), result.dtype)
                file, odd = self.files[parts[places][start + place // result.shape[1]]], values.flat[place]
                raise ValueError(f"{file.name} holds {odd} as {dtype}, which does not fit {result.dtype}. Check dtype.")
            result[slice(start, start + step) if whole else places[start : start + step]] = values if safe else fitted


def _misfit(values: np.ndarray, dtype: np.dtype) -> int:
    """The place of the first of `values` that `dtype` cannot hold."""
    return bisect.bisect_left(range(len(values)), True, key=lambda last: exactly(values[: last + 1], dtype) is None)
