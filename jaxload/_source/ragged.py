"""Rows of different sizes, stored end to end."""

import itertools
import json
import mmap
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxload._arrays import Tree, objects, offsets
from jaxload._source.reader import Reader
from jaxload._source.spec import OBJECTS, LeafSpec, ragged_spec

_DECODERS: dict[str, Callable[[Any], Any]] = {
    "text": bytes.decode,
    "json": lambda data: json.loads(data.decode() or "null"),
    "pickle": pickle.loads,  # only for what this process has just pickled; no file can name it
}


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
    sizes = shapes[:, 0] if shapes.shape[1] == 1 else shapes.prod(axis=1)
    spans = zip(starts.tolist(), (starts + np.maximum(sizes, 0)).tolist())
    if kind == "array":
        found: list[Any] = [values[start:stop] for start, stop in spans]
        return objects(found if shapes.shape[1] == 1 else list(map(np.ndarray.reshape, found, shapes.tolist())))
    # Slicing a memory map or bytes gives bytes in one go.
    if isinstance(whole := getattr(values.base, "obj", values.base), mmap.mmap | bytes) and len(whole) == len(values):
        found = [whole[start:stop] for start, stop in spans]
    else:
        found = list(map(memoryview.tobytes, map(values.data.__getitem__, itertools.starmap(slice, spans))))
    result = objects(found if kind == "bytes" else list(map(_DECODERS[kind], found)))
    result[sizes < 0] = None
    return result
