"""A user's pytree as one source."""

import os
import sys
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree
from jaxload._read.files import File
from jaxload._read.foreign import foreign
from jaxload._read.source import Source, leaf_names, take_rows

_LIST_HINT = "A list is a pytree, not rows: wrap rows in np.asarray(rows) or jaxload.from_rows(rows)."


class Dense(Source):
    def __init__(self, array: np.ndarray) -> None:
        self.array, self.lends = array, array.dtype.hasobject

    def __len__(self) -> int:
        return len(self.array)

    def take(self, rows: np.ndarray) -> np.ndarray:
        return take_rows(self.array, rows)

    def runs(self, starts: np.ndarray, length: int) -> np.ndarray:
        array = self.array
        if array.dtype.hasobject:
            return super().runs(starts, length)
        shape = (max(0, len(array) - length + 1), length, *array.shape[1:])
        return take_rows(np.lib.stride_tricks.as_strided(array, shape, (array.strides[0], *array.strides)), starts)


class Guarded(Source):
    """A source that lies in a mapped file. A map shows later changes to the file, so each read is checked."""

    def __init__(self, file: File, length: int, view: Any) -> None:
        self.file, self.length, self.view = file, length, view

    def __len__(self) -> int:
        return self.length

    def take(self, rows: np.ndarray) -> Tree:
        return self._read(lambda source: source.take(rows))

    def runs(self, starts: np.ndarray, length: int) -> Tree:
        return self._read(lambda source: source.runs(starts, length))

    def lengths(self) -> np.ndarray | None:
        return self._read(lambda source: source.lengths())

    def _read(self, read: Any) -> Any:
        self.file.check()  # reading past the end of a shortened file would kill the process
        try:
            return read(self.view())
        finally:
            self.file.check()


class Range(Source):
    def __init__(self, values: range) -> None:
        self.values = values
        if values and not all(-(2**63) <= end < 2**63 for end in (values[0], values[-1], values.step)):
            raise ValueError(f"{values} holds values that do not fit int64. Use a smaller range.")

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: np.ndarray) -> np.ndarray:
        return rows * self.values.step + self.values.start


class Resident(Source):
    """A `jax.Array`. The loaders gather it on its devices; `take` serves views, which work on the host."""

    def __init__(self, array: jax.Array) -> None:
        self.array = array

    def __len__(self) -> int:
        return self.array.shape[0]

    def take(self, rows: np.ndarray) -> np.ndarray:
        array = self.array
        if isinstance(array, jax.core.Tracer) or not (array.is_fully_addressable or array.is_fully_replicated):
            raise TypeError(
                "Views and host_transform read on the host, which cannot reach an array that is traced or spread over "
                "processes. Pass the array as a plain leaf of the data, and use transform."
            )
        if array.is_fully_replicated and array.addressable_shards[0].device.platform != "cpu":
            return np.array(array.addressable_data(0)[rows])
        return take_rows(np.asarray(array), rows)


class Data(Source):
    """A pytree of sources with one length."""

    def __init__(self, data: Tree) -> None:
        leaves, self.structure = jax.tree.flatten(data)
        if not leaves:
            raise ValueError(f"The data holds no arrays: {data!r}. {_LIST_HINT}")
        self.sources: list[Source] = []
        for index, leaf in enumerate(leaves):
            try:
                self.sources.append(_as_source(leaf))
            except TypeError as error:
                raise TypeError(f"{leaf_names(data)[index]} {error}") from None
            if len(self.sources[index]) != len(self):
                names = leaf_names(data)
                raise ValueError(
                    f"Every leaf needs the same number of rows, but {names[0]} has {len(self)} and {names[index]} has "
                    f"{len(self.sources[index])}. Cut them to one length. {_LIST_HINT}"
                )
        self.bulk = all(source.bulk for source in self.sources)
        self.lends = any(source.lends for source in self.sources)
        self.resident = [source.array for source in self.sources if isinstance(source, Resident)]

    def __len__(self) -> int:
        return len(self.sources[0])

    def take(self, rows: np.ndarray) -> Tree:
        return self.structure.unflatten([source.take(rows) for source in self.sources])

    def take_host(self, rows: Any) -> Tree:
        """Like `take`, but each `jax.Array` is left whole, for its devices to gather."""
        return self.structure.unflatten([s.array if isinstance(s, Resident) else s.take(rows) for s in self.sources])

    def runs(self, starts: np.ndarray, length: int) -> Tree:
        return self.structure.unflatten([source.runs(starts, length) for source in self.sources])

    def lengths(self) -> np.ndarray | None:
        return self.sources[0].lengths()


def _as_source(leaf: Any) -> Source:
    """Errors are sentences that lack their subject, the leaf's name."""
    if isinstance(leaf, Source):
        return leaf
    if isinstance(leaf, range):
        return Range(leaf)
    if isinstance(leaf, str | bytes | os.PathLike):
        raise TypeError(f"is {leaf!r:.80}, which has no rows. Open files with from_npy or the like. {_LIST_HINT}")
    if (pandas := sys.modules.get("pandas")) and isinstance(leaf, pandas.Series | pandas.DataFrame | pandas.Index):
        leaf = _from_pandas(leaf)
    shape = getattr(leaf, "shape", None)
    if shape == () or not hasattr(leaf, "__getitem__") or not (shape or hasattr(leaf, "__len__")):
        remedy = getattr(leaf, "remedy", _LIST_HINT)
        raise TypeError(f"is {leaf!r:.80}, but a leaf must be an array with rows, a range or a source. {remedy}")
    if isinstance(leaf, jax.Array):
        return Resident(leaf)
    if not isinstance(leaf, np.ndarray):
        return foreign(leaf)
    if hasattr(leaf, "mask") and np.ma.is_masked(leaf):
        raise TypeError("has masked values, which a batch cannot show. Pass array.filled(value).")
    dense = Dense(np.asarray(leaf))
    if isinstance(leaf, np.memmap) and leaf.mode == "r" and leaf.filename and os.path.exists(leaf.filename):
        return Guarded(File(os.fspath(leaf.filename)), len(dense), lambda: dense)
    return dense


def _from_pandas(table: Any) -> np.ndarray:
    values, flat = table.to_numpy(), table.ndim == 1
    for name, column in [(table.name, table)] if flat else table.items():
        kind = getattr(column.dtype, "categories", column).dtype.kind
        if kind in "iub" and column.hasnans:
            raise TypeError(f"has missing values in the {column.dtype} column {name!r}. Fill or drop them.")
    if not flat and values.dtype == object:
        raise TypeError("is a DataFrame whose columns make no one numeric array. Pass jaxload.from_arrow(frame).")
    return values
