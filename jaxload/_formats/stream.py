"""Files that are read from start to end, for `stream_iter`."""

import contextlib
import functools
import itertools
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxload._arrays import Tree, objects
from jaxload._formats.lines import read_lines
from jaxload._hints import Hints
from jaxload._source.batches import row_spec, snapshot
from jaxload._source.computed import Computed
from jaxload._source.spec import OBJECTS, PROBES
from jaxload._storage.files import File, begun_early, for_each_file

type ReadFile = Callable[[str], Iterable[Any]]

_ROWS = 64  # of a user's reader, handed over at once
_SAMPLE_BYTES = 2**12


class _Placed(NamedTuple):
    """A row that knows where it came from. `value` is an error for a line that is not text."""

    value: Any
    file: str
    number: int


class StreamFiles:
    """Reads files into blocks of rows: with `read`, or else as lines. If `placed`, each row is a `_Placed`."""

    def __init__(self, read: ReadFile | None, placed: bool) -> None:
        self.read, self.placed = read, placed

    def each(self, files: list[File]) -> Iterator[Iterator[list[Any]]]:
        """The blocks of each file in turn."""
        return map(self.blocks, begun_early(files) if self.read is None else files)

    def blocks(self, file: File) -> Iterator[list[Any]]:
        numbers = itertools.count(1 if self.read is None else 0)
        for block in read_lines(file.unpacked(), self.placed) if self.read is None else _users_blocks(self.read, file):
            yield list(map(_Placed, block, itertools.repeat(file.name), numbers)) if self.placed else block


def _users_blocks(read: ReadFile, file: File) -> Iterator[list[Any]]:
    block: list[Any] = []
    try:
        if isinstance(given := read(file.path), Mapping | str | bytes) or hasattr(given, "columns"):
            raise TypeError(
                f"read must yield rows, but a loop over its {type(given).__name__} gives none. "
                "For a pandas frame, return frame.to_dict('records')."
            )
        rows = map(snapshot, given)  # the reader may reuse a row
        while block.extend(itertools.islice(rows, _ROWS)) or block:  # type: ignore[func-returns-value]
            yield block
            block = []
    except Exception as error:
        error.add_note(f"Raised while reading {file.name}.")
        yield block  # the rows before the fault are still due
        raise


class StreamRows(Computed):
    """Makes batches of a stream's rows. The rows themselves stand in for ids, and the first file's fix the spec."""

    remedy = "Make read yield rows of one shape, or give them one in host_transform."

    def __init__(self, files: list[File], reading: StreamFiles) -> None:
        super().__init__()
        self._files, self._reading, self._placed, self._lines = files, reading, reading.placed, reading.read is None

    def __len__(self) -> int:
        return 0

    @functools.cached_property
    def _first_rows(self) -> np.ndarray:
        rows: list[Any] = []
        with contextlib.suppress(Exception):  # the fault is raised in its turn
            rows.extend(
                itertools.islice(
                    (row for f in self._files for block in self._reading.blocks(f) for row in block), PROBES
                )
            )
        return objects(rows)

    def first_rows(self) -> np.ndarray:
        return self._first_rows

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets the rows, and needs no files."""
        return {**vars(self), "_first_rows": self._first_rows, "_files": None, "_reading": None}

    @functools.cached_property
    def spec(self) -> Tree:
        return OBJECTS if self._lines else super().spec

    def _values(self, rows: np.ndarray) -> np.ndarray:
        if not self._placed:
            return rows
        values = objects([row.value for row in rows])
        for value in values if self._lines else ():
            if isinstance(value, Exception):
                raise value
        return values

    def describe(self, rows: np.ndarray, hints: Hints) -> Tree:
        return row_spec(self._values(rows[:1])[0], False, self.origin(rows[0]))

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        if self._lines:  # which need no checks
            return self._values(rows)
        columns = self.columns(rows, hints)
        columns.put_rows(0, self._values(rows).tolist())
        return columns.batch

    def examples(self, rows: np.ndarray, hints: Hints) -> Callable[[int], Tree]:
        values = self._values(rows).tolist()
        # A transform may change its example, which padding or a second try would then see.
        return values.__getitem__ if self._lines else lambda index: snapshot(values[index])

    def row_id(self, row: Any) -> int:
        return row.number - self._lines

    def origin(self, row: Any) -> str:
        if self._placed:
            return f"{row.file}, {'line' if self._lines else 'row'} {row.number}"
        return f"the stream's row {row!r:.80}"


def identities(files: list[File]) -> list[list[Any]]:
    """What tells these files from others, or from the same in another order, wherever they are copied to.

    The second list, of names and sizes alone, is what cursors of format 1 may have.
    """
    names = [(os.path.basename(file.name), file.size) for file in files]
    counts = Counter(names)

    def ends(file: File) -> int:
        return zlib.crc32(file.read(0, _SAMPLE_BYTES) + file.read(max(0, file.size - _SAMPLE_BYTES), file.size))

    twins = [file for name, file in zip(names, files) if counts[name] > 1]
    checksums = iter(for_each_file(ends, twins))
    return [[name if counts[name] == 1 else (*name, next(checksums)) for name in names], names]
