"""Rows of different sizes, stored end to end."""

import json
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxload._arrays import offsets
from jaxload._read.source import Source, objects

_DECODERS: dict[str, Callable[[Any], Any]] = {
    "text": bytes.decode,
    "bytes": bytes,
    "json": json.loads,
    "pickle": pickle.loads,  # only for what this process has just pickled; a cache cannot name it
}


class Ragged(Source):
    """Row i has the shape `shapes[i]` and begins at `values[starts[i]]`. A first size of -1 stands for None.

    A `kind` other than "array" says how to decode a row of bytes.
    """

    def __init__(self, kind: str, values: np.ndarray, starts: np.ndarray, shapes: np.ndarray) -> None:
        self.kind, self.values, self.starts, self.shapes = kind, values, starts, shapes

    @classmethod
    def of_bytes(cls, kind: str, rows: list[bytes | None]) -> "Ragged":
        sizes = np.array([-1 if row is None else len(row) for row in rows], np.int64)
        values = np.frombuffer(b"".join(filter(None, rows)), np.uint8)
        return cls(kind, values, offsets(sizes.clip(0))[:-1], sizes[:, None])

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.starts.nbytes + self.shapes.nbytes

    def lengths(self) -> np.ndarray | None:
        return np.array(self.shapes[:, 0]) if self.kind == "array" else None

    def take(self, rows: np.ndarray) -> np.ndarray:
        starts, shapes = self.starts[rows], self.shapes[rows]
        spans = zip(starts.tolist(), (starts + shapes.prod(axis=1).clip(0)).tolist())
        if self.kind == "array":
            found = [self.values[start:stop] for start, stop in spans]
            if shapes.shape[1] != 1:
                found = [row.reshape(shape) for row, shape in zip(found, shapes.tolist())]
            return objects(found)
        decode, memory = _DECODERS[self.kind], self.values.data
        result = objects([decode(memory[start:stop].tobytes()) for start, stop in spans])
        result[shapes[:, 0] < 0] = None
        return result
