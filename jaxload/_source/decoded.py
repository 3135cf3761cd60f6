"""A table's decoded rows, on temporary disk."""

import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxload._buffers import PIECE_BYTES, empty
from jaxload._source.ragged import Ragged, cut_rows
from jaxload._storage.budget import Scratch
from jaxload._take import take_rows

_CACHED_BYTES = 2**18  # what a processor's cache holds with ease
_LEAST_ROWS = 1024  # fewer are not worth a call for each column

Column = np.ndarray | Ragged


class DecodedCopy:
    """Room for `rows` rows of columns like `template`.

    Columns of single numbers of one size lie side by side, so a shuffled row costs one trip to memory or disk, and
    not one for each column. Any other array has a region of its own. Ragged values go anywhere.
    """

    def __init__(self, template: list[Column], rows: int) -> None:
        self._template, self._like, self._rows = template, _arrays(template), rows
        bundles: dict[Any, list[int]] = {}
        for place, array in enumerate(self._like):
            bundles.setdefault(array.itemsize if _row_bytes(array) == array.itemsize else (place,), []).append(place)
        self._scratch, self._lock = Scratch(), threading.Lock()
        self._regions = [(places, self._scratch.reserve(rows * self._width(places))) for places in bundles.values()]

    def _width(self, places: list[int]) -> int:
        return len(places) * _row_bytes(self._like[places[0]])

    def write(self, start: int, columns: list[Column], size: int) -> bool:
        """Store columns of `size` bytes as the rows from `start` on, if the budget has room."""
        with self._lock:
            if not self._scratch.afford(size):
                return False
        arrays = _arrays([self._with_values_stored(x) if isinstance(x, Ragged) else x for x in columns])
        for places, region in self._regions:
            at = region + start * self._width(places)
            for piece in _side_by_side([arrays[place] for place in places]):
                self._scratch.write(piece, at)
                at += piece.nbytes
        return True

    def _with_values_stored(self, column: Ragged) -> Ragged:
        place = self._scratch.write(column.values) // column.values.itemsize
        return Ragged(column.kind, column.values, column.starts + place, column.shapes)

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        """Each column's values for `rows`, which must have been written."""
        memory, found = self._scratch.memory(), list(self._like)
        for places, region in self._regions:
            like = self._like[places[0]]
            if len(places) == 1:
                stored = np.ndarray((self._rows, *like.shape[1:]), like.dtype, memory, region)
                found[places[0]] = take_rows(stored, rows)
                continue
            stored = np.ndarray((self._rows, len(places)), _word(like), memory, region)
            for place, words in zip(places, _columns_of(stored, rows)):
                like = self._like[place]
                found[place] = words.view(like.dtype).reshape(len(rows), *like.shape[1:])
        arrays = iter(found)
        return [
            cut_rows(like.kind, memory.view(like.values.dtype), next(arrays), next(arrays))
            if isinstance(like, Ragged)
            else next(arrays)
            for like in self._template
        ]


def _arrays(columns: list[Column]) -> list[np.ndarray]:
    """The arrays that have a row for each of the table's."""
    return [array for x in columns for array in ([x.starts, x.shapes] if isinstance(x, Ragged) else [x])]


def _row_bytes(array: np.ndarray) -> int:
    return array.itemsize * math.prod(array.shape[1:])


def _word(array: np.ndarray) -> str:
    return f"u{array.itemsize}"


def _side_by_side(arrays: list[np.ndarray]) -> Iterator[np.ndarray]:
    """The rows of all `arrays` together, in pieces."""
    if len(arrays) == 1:
        yield arrays[0]
        return
    columns = [array.reshape(-1).view(_word(array)) for array in arrays]
    step = max(_LEAST_ROWS, PIECE_BYTES // (len(columns) * columns[0].itemsize))
    for at in range(0, len(columns[0]), step):
        piece = empty((min(step, len(columns[0]) - at), len(columns)), columns[0].dtype)
        yield np.stack([column[at : at + step] for column in columns], 1, piece)


def _columns_of(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`table[rows].T`, with each of its rows contiguous and aligned."""
    lines = -(-len(rows) * table.itemsize // 64) | 1  # an odd count, or all the columns would share a few cache sets
    result = empty((table.shape[1], lines * 64 // table.itemsize), table.dtype)[:, : len(rows)]
    step = max(16, _CACHED_BYTES // table.strides[0])
    for at in range(0, len(rows), step):
        result[:, at : at + step] = table.take(rows[at : at + step], 0, mode="clip").T
    return result
