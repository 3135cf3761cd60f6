"""Reading a cache's files."""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxload._arrays import Tree, groups, locate, objects, offsets, overlaps, spans
from jaxload._hints import Hints
from jaxload._source.end_to_end import EndToEnd
from jaxload._source.ragged import cut_rows, sizes_of
from jaxload._source.reader import Reader, Span
from jaxload._source.spec import LeafSpec
from jaxload._source.stored import InFiles, Part, StoredArray
from jaxload._storage.ranges import Ranges


class Origins:
    """Where a cache's rows came from: its `source` while that is at hand, or else each part's name."""

    def __init__(self, names: Sequence[str], counts: Sequence[int], source: Reader | None, by_part: bool) -> None:
        self._names, self._starts, self._source, self._by_part = names, offsets(counts), source, by_part

    def __call__(self, row: int) -> str:
        if self._source is not None and self._source.has_files:
            return self._source.origin(row)
        ((part, within, _),) = overlaps(self._starts, row, row + 1)
        return f"{self._names[part]}, row {within if self._by_part else row}"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_source": None}


class _Cached(InFiles):
    """Rows of one leaf, from row `first` of the cache on."""

    origins: Origins
    first: int

    def origin(self, row: int) -> str:
        return self.origins(self.first + range(len(self))[row])


class CachedArray(_Cached, StoredArray):
    """A leaf of one shape."""

    def __init__(self, parts: Sequence[Part], shape: Any, dtype: np.dtype, origins: Origins, first: int) -> None:
        StoredArray.__init__(self, parts, shape, dtype)
        self.origins, self.first = origins, first


class CachedRagged(_Cached):
    """A leaf whose rows lie end to end in `values`, with one of `kinds` for each part.

    A row of `spans` has the row's start among its part's values, and its shape. `firsts` may have a bit for each value.
    """

    def __init__(
        self,
        values: Sequence[Part],
        counts: Sequence[int],
        kinds: Sequence[str],
        spans: Reader,
        firsts: Sequence[Part],
        spec: LeafSpec,
        origins: Origins,
        first: int,
    ) -> None:
        super().__init__([part.file for part in values], counts, None)
        self.spec, self.origins, self.first = spec, origins, first  # type: ignore[assignment]
        self._values, self._spans, self._firsts = values, spans, firsts
        self._offsets = np.array([part.offset for part in values])
        forms = [(kind, part.dtype) for kind, part in zip(kinds, values)]
        self._forms = list(dict.fromkeys(forms))
        self._form_of = np.array(list(map(self._forms.index, forms)))
        self._ranges = Ranges(self.files, max(1, sum(file.size for file in self.files) / max(1, len(self))))

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        table, parts, result = self._spans.read(rows, hints), locate(self.starts, rows)[0], np.empty(len(rows), object)
        for form, mine in groups(self._form_of[parts]):
            (kind, dtype), ids, shapes = self._forms[form], np.arange(len(rows))[mine], table[mine, 1:]
            starts, counts = self._offsets[parts[mine]] + table[mine, 0] * dtype.itemsize, sizes_of(shapes)
            for memory, places, at in self._ranges.pieces(parts[mine], starts, counts * dtype.itemsize, hints):
                if kind != "array":
                    result[ids[places]] = cut_rows(kind, memory, at, shapes[places])
                    continue
                served = np.int64 if self.spec.dtype is None else self.spec.dtype
                each = zip(shapes[places].tolist(), at.tolist())
                result[ids[places]] = objects(
                    [np.ndarray(shape, dtype, memory, start).astype(served) for shape, start in each]
                )
        return result

    def lengths(self) -> np.ndarray | None:
        if not self.spec.ragged:
            return None
        return np.concatenate([np.zeros(0, int), *(self._spans.take(rows)[:, 1] for rows in spans(len(self), 2**20))])

    def end_to_end(self) -> Reader | None:
        if not self._firsts or self.spec.dtype is None:
            return None
        return EndToEnd(StoredArray(self._values, (), self.spec.dtype), _Bits(self))

    def document_at(self, part: int, value: int) -> int:
        """The row that holds a value of a part."""
        rows = range(*self.starts[part : part + 2].tolist())
        return rows.start + bisect.bisect_right(rows, value, key=lambda row: self._spans[row][0]) - 1

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return *super().facts(start, stop), self._spans.take(np.arange(start, stop))


class _Bits(Reader):
    """For each value of a cache's documents, whether it is the first of its own. It keeps nothing in memory."""

    spec = LeafSpec((), np.dtype(bool))  # type: ignore[assignment]

    def __init__(self, documents: CachedRagged) -> None:
        super().__init__(documents)
        self._documents, self._bytes = documents, StoredArray(documents._firsts, (), np.dtype(np.uint8))
        self._starts = offsets([part.rows for part in documents._values])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        parts, within = locate(self._starts, rows)
        return (
            self._bytes.read(self._bytes.starts[parts] + within // 8, hints._replace(block=0)) & (128 >> within % 8) > 0
        )

    def runs(self, starts: np.ndarray, length: int, hints: Hints) -> Tree:
        (parts, within), count = locate(self._starts, starts), (length + 14) // 8
        first = self._bytes.starts[parts] + within // 8
        easy = (starts + length <= self._starts[parts + 1]) & (first + count <= len(self._bytes))
        result, ids = np.empty((len(starts), length), bool), np.flatnonzero(easy)
        bits = np.unpackbits(self._bytes.runs(first[ids], count, hints.scaled(1 / 8)), axis=1).view(bool)
        for shift, places in groups(within[ids] % 8):
            result[ids[places]] = bits[places, shift : shift + length]
        if len(ids) < len(starts):
            result[~easy] = super().runs(starts[~easy], length, hints)
        return result

    def inputs(self, start: int, stop: int) -> Iterable[Span]:
        ends = zip(*(each.tolist() for each in locate(self._starts, np.array([start, stop - 1]))))
        first, last = itertools.starmap(self._documents.document_at, ends)
        return [Span(self._documents, first, last + 1)]


def npy_part(file: Any, rows: int, shape: Sequence[int], dtype: np.dtype) -> Part:
    """A `.npy` file whose header need not be read, since its array ends where the file does."""
    return Part(file, file.size - rows * math.prod(shape) * dtype.itemsize, rows, dtype)
