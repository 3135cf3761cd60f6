"""A column in memory that lies in pieces, as Arrow's do.

A Hugging Face dataset has a piece for each 1,000 rows, so a shuffled batch has nearly as many pieces as rows. Reading
each piece in turn, as `Concat` does, would cost far more than the rows.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxload._arrays import Tree, groups, locate, objects, offsets
from jaxload._formats.arrow_types import pa
from jaxload._hints import Hints
from jaxload._source.ragged import Ragged, as_rows, sizes_of
from jaxload._source.reader import Reader
from jaxload._source.spec import OBJECTS, column_spec
from jaxload._take import take_rows

_GATHER_ROWS, _GATHER_BYTES = 16, 2**16  # of one piece; with less of both, rows are quicker to copy one by one
_HASHED_ROWS = 1000


class _Pieces(Reader):
    def __init__(self, pieces: Sequence[Any], ids: np.ndarray | None) -> None:
        self._bounds, self._ids = offsets(list(map(len, pieces))), ids

    def __len__(self) -> int:
        return self._bounds.item(-1) if self._ids is None else len(self._ids)

    def _stored(self, rows: np.ndarray) -> np.ndarray:
        return rows if self._ids is None else self._ids[rows]

    def _to_hash(self, rows: np.ndarray) -> np.ndarray:
        return self.take(rows)

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return [_Unread(self._to_hash, at, min(stop, at + _HASHED_ROWS)) for at in range(start, stop, _HASHED_ROWS)]


@dataclasses.dataclass
class _Unread:
    """Rows that are read only when they are hashed, since a whole column may not fit in memory."""

    read: Callable[[np.ndarray], np.ndarray]
    start: int
    stop: int

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self.read(np.arange(self.start, self.stop))


class _ArrayPieces(_Pieces):
    def __init__(self, pieces: Sequence[np.ndarray], ids: np.ndarray | None) -> None:
        super().__init__(pieces, ids)
        self._pieces, self.spec = pieces, column_spec(pieces[0])  # type: ignore[assignment]

    def read(self, rows: np.ndarray, hints: Hints) -> np.ndarray:
        pieces, (which, within) = self._pieces, locate(self._bounds, self._stored(rows))
        visits = min(len(pieces), int(np.count_nonzero(np.diff(which))) + 1)  # at most
        if visits == 1:
            return take_rows(pieces[which[0] if len(rows) else 0], within, hints)
        result = hints.empty((len(rows), *pieces[0].shape[1:]), pieces[0].dtype)
        if len(rows) >= _GATHER_ROWS * visits or result.nbytes >= _GATHER_BYTES * visits:
            for piece, places in groups(which):
                result[places] = take_rows(pieces[piece], within[places])
        else:  # assigning each row would let go of the GIL each time, and threads would mostly wait for it
            found = [pieces[piece][row : row + 1].tobytes() for piece, row in zip(which.tolist(), within.tolist())]
            result[...] = np.ndarray(result.shape, result.dtype, b"".join(found))
        return result


class _RaggedPieces(_Pieces):
    def __init__(self, pieces: Sequence[Ragged], ids: np.ndarray | None) -> None:
        super().__init__(pieces, ids)
        self._kind, self.spec, self.returns_views = pieces[0].kind, pieces[0].spec, pieces[0].returns_views
        self._values = [piece.values for piece in pieces]
        self._starts = np.concatenate([piece.starts for piece in pieces])
        self._shapes = np.concatenate([piece.shapes for piece in pieces])

    def lengths(self) -> np.ndarray | None:
        return self._shapes[self._stored(np.arange(len(self))), 0] if self._kind == "array" else None

    def _flat(self, rows: np.ndarray) -> tuple[list[Any], np.ndarray]:
        """Each row's values as a flat view, and the rows' shapes."""
        stored = self._stored(rows)
        values, starts, shapes = self._values, self._starts[stored], self._shapes[stored]
        spans = zip(locate(self._bounds, stored)[0].tolist(), starts.tolist(), (starts + sizes_of(shapes)).tolist())
        return [values[piece][start:stop] for piece, start, stop in spans], shapes

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        found, shapes = self._flat(rows)
        return as_rows(self._kind, found if self._kind == "array" else list(map(np.ndarray.tobytes, found)), shapes)

    def _to_hash(self, rows: np.ndarray) -> np.ndarray:
        """The values as they lie, which is several times quicker than hashing each row."""
        return np.concatenate(self._flat(rows)[0])

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return self._kind, self._shapes[self._stored(np.arange(start, stop))], *super().facts(start, stop)


class _ValuePieces(_Pieces):
    """Arrow's arrays, as Python's values."""

    spec = OBJECTS  # type: ignore[assignment]

    def __init__(self, pieces: Sequence[Any], ids: np.ndarray | None) -> None:
        super().__init__(pieces, ids)
        self._pieces = pieces

    def read(self, rows: np.ndarray, hints: Hints) -> np.ndarray:
        places = zip(*map(np.ndarray.tolist, locate(self._bounds, self._stored(rows))))
        found = [self._pieces[piece].slice(row, 1) for piece, row in places]
        return objects(pa.concat_arrays(found).to_pylist() if found else [])


def from_pieces(pieces: Sequence[Any], ids: np.ndarray | None) -> np.ndarray | Reader:
    """NumPy's arrays, `Ragged` columns or Arrow's arrays, end to end and not copied. With `ids`, only those rows."""
    if not isinstance(pieces[0], np.ndarray | Ragged):
        return _ValuePieces(pieces, ids)
    if len(pieces) == 1 and ids is None:
        return pieces[0]
    return _RaggedPieces(pieces, ids) if isinstance(pieces[0], Ragged) else _ArrayPieces(pieces, ids)
