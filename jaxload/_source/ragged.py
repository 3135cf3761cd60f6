"""Rows of different sizes, stored end to end."""

import itertools
import json
import marshal
import mmap
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxload._arrays import Tree, objects, offsets
from jaxload._source.reader import Reader
from jaxload._source.spec import OBJECTS, LeafSpec, ragged_spec

_DECODERS: dict[str, Callable[[list[bytes]], list[Any]]] = {
    "bytes": lambda rows: rows,
    "text": lambda rows: list(map(bytes.decode, rows)),
    "json": lambda rows: json.loads((b"[%b]" % b",".join([row or b"null" for row in rows])).decode()),
    "marshal": lambda rows: [marshal.loads(row, allow_code=False) if row else None for row in rows],
    "pickle": lambda rows: list(map(pickle.loads, rows)),  # of this process only; no file can name this kind
}
_SHORT_TEXT = 24  # bytes, on average


class Ragged(Reader):
    """Row i has the shape `shapes[i]` and begins at `values[starts[i]]`. A first size of -1 stands for None.

    A `kind` other than "array" says what a row of bytes holds. `inner` is an array's usual further sizes.
    """

    def __init__(
        self, kind: str, values: np.ndarray, starts: np.ndarray, shapes: np.ndarray, inner: tuple[int, ...] = ()
    ) -> None:
        self.kind, self.values, self.starts, self.shapes, self.inner = kind, values, starts, shapes, inner
        self.returns_views = kind == "array"

    @classmethod
    def of_bytes(cls, kind: str, rows: Sequence[bytes | None]) -> "Ragged":
        sizes = np.array([-1 if row is None else len(row) for row in rows], np.int64)
        values = np.frombuffer(b"".join(filter(None, rows)), np.uint8)
        return cls(kind, values, offsets(sizes.clip(0))[:-1], sizes[:, None])

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def spec(self) -> LeafSpec:  # type: ignore[override]
        return ragged_spec(self.values.dtype, self.inner) if self.kind == "array" else OBJECTS

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.starts.nbytes + self.shapes.nbytes

    def lengths(self) -> np.ndarray | None:
        return np.array(self.shapes[:, 0]) if self.kind == "array" else None

    def read(self, rows: np.ndarray, hints: Any = None) -> Tree:
        return cut_rows(self.kind, self.values, self.starts[rows], self.shapes[rows])

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return [self.read(np.arange(start, stop))]


def cut_rows(kind: str, values: np.ndarray, starts: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """The rows of a `Ragged`. Arrays are views of `values`."""
    sizes = sizes_of(shapes)
    if kind == "array":
        return as_rows(kind, [values[start:stop] for start, stop in _spans(starts, sizes)], shapes)
    if kind == "text" and (words := _words(values, starts, sizes)):
        return _with_nulls(words, shapes)
    return as_rows(kind, _bytes(values, _spans(starts, sizes)), shapes)


def sizes_of(shapes: np.ndarray) -> np.ndarray:
    """How many values each row has."""
    return np.maximum(shapes[:, 0] if shapes.shape[1] == 1 else shapes.prod(axis=1), 0)


def as_rows(kind: str, found: list[Any], shapes: np.ndarray) -> np.ndarray:
    """Rows from their values: flat arrays for the kind "array", and otherwise bytes."""
    if kind == "array":
        return objects(found if shapes.shape[1] == 1 else list(map(np.ndarray.reshape, found, shapes.tolist())))
    return _with_nulls(_DECODERS[kind](found), shapes)


def _with_nulls(rows: list[Any], shapes: np.ndarray) -> np.ndarray:
    result = objects(rows)
    result[shapes[:, 0] < 0] = None
    return result


def _spans(starts: np.ndarray, sizes: np.ndarray) -> Iterator[tuple[int, int]]:
    return zip(starts.tolist(), (starts + sizes).tolist())


def _bytes(values: np.ndarray, spans: Iterator[tuple[int, int]]) -> list[bytes]:
    # Slicing a memory map or bytes gives bytes in one go.
    if isinstance(whole := getattr(values.base, "obj", values.base), mmap.mmap | bytes) and len(whole) == len(values):
        return [whole[start:stop] for start, stop in spans]
    return list(map(memoryview.tobytes, map(values.data.__getitem__, itertools.starmap(slice, spans))))


def _words(values: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> list[str] | None:
    """Many short texts, such as labels, are several times quicker to decode as one and split. None for any others."""
    if len(sizes) < 200 or not 0 < sizes.sum() <= _SHORT_TEXT * len(sizes):
        return None
    bounds = offsets(sizes + 1)
    places = np.repeat(starts - bounds[:-1], sizes + 1)
    places += np.arange(len(places))
    joined = values.take(places, mode="clip")
    joined[bounds[1:] - 1] = 0
    try:
        words = str(joined[:-1].data, "utf-8").split("\0")
    except UnicodeDecodeError:
        return None
    return words if len(words) == len(sizes) else None
