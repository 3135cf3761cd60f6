"""Arrays in memory."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree, shares_host_memory
from jaxload._checks import Tracer
from jaxload._hints import Hints
from jaxload._source.reader import Reader
from jaxload._source.spec import LeafSpec, column_spec
from jaxload._storage.files import LocalFile
from jaxload._take import take_rows


class Array(Reader):
    """A NumPy array. If it maps a `file`, each read checks that the file is unchanged."""

    stays_home = True

    def __init__(self, array: np.ndarray, file: LocalFile | None = None) -> None:
        self.array, self._file = array, file
        self.returns_views = self.shares_objects = array.dtype.hasobject
        self.laborious = not (array.dtype.hasobject or array[:1].flags.c_contiguous)

    def __len__(self) -> int:
        return len(self.array)

    @functools.cached_property
    def spec(self) -> Tree:
        return column_spec(self.array)

    def read(self, rows: np.ndarray, hints: Hints) -> np.ndarray:
        return self._checked(self.array, rows, hints)

    def runs(self, starts: np.ndarray, length: int, hints: Hints) -> np.ndarray:
        if self.array.dtype.hasobject:
            return super().runs(starts, length, hints)
        array = self.array
        shape = (max(0, len(array) - length + 1), length, *array.shape[1:])
        windows = np.lib.stride_tricks.as_strided(array, shape, (array.strides[0], *array.strides))
        return self._checked(windows, starts, hints)

    def _checked(self, array: np.ndarray, rows: np.ndarray, hints: Hints) -> np.ndarray:
        if self._file is None:
            return take_rows(array, rows, hints)
        self._file.check()  # reading past the end of a shortened file would kill the process
        result = take_rows(array, rows, hints)
        self._file.check()
        return result

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return [self.array[start:stop]]

    def __reduce__(self) -> Any:
        if self._file and (mapping := mapped_view(self.array)):
            return _mapped_again, (mapping, self._file)
        return Array, (self.array,)


def mapped_view(array: np.ndarray) -> tuple[Any, ...] | None:
    """If `array` is a view of an `np.memmap`'s file, the arguments for `map_again`."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or not root.filename or root.mode == "c" or root.base is None:
        return None
    return root.filename, root.offset + array.ctypes.data - root.ctypes.data, array.shape, array.dtype, array.strides


def map_again(path: Any, offset: int, shape: Any, dtype: Any, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)


def _mapped_again(mapping: tuple[Any, ...], file: LocalFile) -> Array:
    file.check()
    return Array(map_again(*mapping), file)


class Range(Reader):
    """A `range`, which takes no memory."""

    spec = LeafSpec((), np.dtype(np.int64))  # type: ignore[assignment]

    def __init__(self, values: range) -> None:
        self.values = values
        if values and not all(-(2**63) <= end < 2**63 for end in (values[0], values[-1], values.step)):
            raise ValueError(f"{values} holds values that do not fit int64. Use a smaller range.")

    def __len__(self) -> int:
        return len(self.values)

    def read(self, rows: np.ndarray, hints: Hints) -> np.ndarray:
        return rows * self.values.step + self.values.start

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return [self.values[start:stop]]


class DeviceArray(Reader):
    """A `jax.Array`. The iterators gather it on its devices; `read` serves views, which work on the host."""

    stays_home = True

    def __init__(self, array: jax.Array) -> None:
        self.array = array

    def __len__(self) -> int:
        return self.array.shape[0]

    @property
    def spec(self) -> Tree:  # type: ignore[override]
        return LeafSpec(self.array.shape[1:], self.array.dtype)

    def read(self, rows: np.ndarray, hints: Hints) -> np.ndarray:
        array = self.array
        if isinstance(array, Tracer) or not (array.is_fully_addressable or array.is_fully_replicated):
            raise TypeError(
                "Views and host_transform read on the host, which cannot reach an array that is traced or spread over "
                "processes. Pass the array as a plain leaf of the data, and use transform."
            )
        if not len(rows) or not array.is_fully_replicated or shares_host_memory(array.addressable_shards[0].device):
            return take_rows(np.asarray(array), rows) if len(rows) else np.zeros((0, *array.shape[1:]), array.dtype)
        # JAX compiles for each number of ids, so all reads use one.
        each = max(1, min(2**10, 2**22 * len(array) // max(1, array.nbytes)))
        ids = np.resize(rows, (-(-len(rows) // each), each))
        pieces = [_take(array.addressable_data(0), some) for some in ids]
        return np.concatenate(jax.device_get(pieces))[: len(rows)]

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return [np.asarray(self.array)[start:stop]]


@jax.jit
def _take(array: jax.Array, rows: jax.Array) -> jax.Array:
    return array[rows]


class RowIds(Reader):
    """Stands in for a `jax.Array` that its devices will gather: a batch of it is only the ids."""

    def __init__(self, length: int) -> None:
        self._length = length
        self.spec = LeafSpec((), jax.dtypes.canonicalize_dtype(int) if length < 2**31 else np.dtype(np.int64))  # type: ignore[assignment]

    def __len__(self) -> int:
        return self._length

    def read(self, rows: np.ndarray, hints: Hints) -> np.ndarray:
        return rows.astype(self.spec.dtype, copy=False)
