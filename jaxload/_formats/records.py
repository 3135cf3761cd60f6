"""For formats whose rows are ranges of bytes: a scan says where the rows lie, and `Records` reads them."""

import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxload._arrays import Tree, locate, raw
from jaxload._hints import Hints
from jaxload._source.ragged import cut_rows
from jaxload._source.spec import OBJECTS
from jaxload._source.stored import InFiles
from jaxload._storage.files import File, map_stream
from jaxload._storage.listing import Listing
from jaxload._storage.ranges import Ranges

_LARGE_ROW = 2**15  # bytes; slicing a map would hold the GIL while such a row comes from disk
_LARGEST_IN_MEMORY = 2**24  # bytes of an index


class Records(InFiles):
    """`spans[i]` has the shape `(rows of files[i], fields, 2)`: where each field starts, and its size or -1 for None.

    A row is its one field, or a dict if the fields have `names`. A subclass may `cut` other things than bytes.
    """

    kind = "bytes"
    gap = 256
    fields: slice | list[int] = slice(None)  # those that are read

    def __init__(
        self, listing: Listing, files: Sequence[File], spans: Sequence[np.ndarray], names: Sequence[str] | None = None
    ) -> None:
        super().__init__(files, list(map(len, spans)), listing)
        self.names, self.spans = names, _joined(spans)
        self._sizes = [int(each[-1].sum(axis=1).max(initial=0)) if len(each) else 0 for each in spans]
        row_bytes = max(1, sum(self._sizes) / max(1, len(self)))
        self._ranges = Ranges(files, row_bytes, self.gap, mapped=row_bytes < _LARGE_ROW)

    @property
    def spec(self) -> Tree:  # type: ignore[override]
        return OBJECTS if self.names is None else dict.fromkeys(self.names, OBJECTS)

    def cut(self, memory: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return cut_rows(self.kind, memory, starts, sizes[:, None])

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        starts, sizes = (spans := self.spans[rows][:, self.fields]).reshape(-1, 2).T
        which = np.repeat(locate(self.starts, rows)[0], spans.shape[1])
        values = np.empty(len(starts), object)
        present = np.flatnonzero(sizes >= 0)
        starts, sizes = starts[present], sizes[present]
        for memory, places, at in self._ranges.pieces(which[present], starts, sizes, hints):
            values[present[places]] = self.cut(memory, at, sizes[places])
        if self.names is None:
            return values
        return {name: values[field :: len(self.names)].copy() for field, name in enumerate(self.names)}

    def check(self, start: int, stop: int, hints: Hints) -> None:
        self.check_unpacking(self._sizes, start, stop, hints)

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return *super().facts(start, stop), self.kind


def _joined(tables: Sequence[np.ndarray]) -> np.ndarray:
    """The files' indexes as one. A large one is mapped from temporary disk, so that the system can reclaim it."""
    if sum(table.nbytes for table in tables) <= _LARGEST_IN_MEMORY:
        return np.concatenate(tables)
    with tempfile.TemporaryFile() as stream:
        stream.writelines(map(raw, tables))
        stream.flush()
        return map_stream(stream).view(np.int64).reshape(-1, *tables[0].shape[1:])
