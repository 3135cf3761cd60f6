"""`where`."""

import contextlib
import functools
import math
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxload._arrays import NO_ROWS, Tree
from jaxload._checks import checked_function
from jaxload._source.batches import CALL_ROWS
from jaxload._source.computed import known_spec, slices
from jaxload._source.data import Data, as_reader
from jaxload._source.reader import Reader
from jaxload._source.source import Source
from jaxload._source.sweep import sweep
from jaxload._views.picking import Subset

type Path = tuple[Any, ...]  # the names or places that lead to a column

_CONTAINERS = dict, tuple, list
_WHOLE_BYTES = 2**25


def where(data: Tree, fn: Callable[[Tree], ArrayLike]) -> Source:
    """View the rows of `data` for which `fn(batch)` is true. It reads the data once, now, and keeps only row ids.

    If `fn` only looks columns up, as `batch["label"]` does, no others are read. It is first called on no rows.

    Examples:
        >>> jaxload.where(range(10), lambda x: x % 3 == 0)[:]
        array([0, 3, 6, 9])
    """
    source, fn = as_reader(data), checked_function("where's fn", fn)
    columns = _columns_asked_for(source, fn)
    if not columns:
        return _kept_rows(source, source, lambda rows, batch: _passing(rows, fn(batch)))
    most = _rows_that_fit(source)

    def kept(rows: np.ndarray, batch: Tree) -> np.ndarray:
        parts = slices(len(rows), most)
        return np.concatenate([kept_by_name(rows[part], [leaf[part] for leaf in batch]) for part in parts])

    def kept_by_name(rows: np.ndarray, values: list[np.ndarray]) -> np.ndarray:
        whole = functools.cache(lambda: source.take(rows))
        with contextlib.suppress(Exception):  # if a real batch does not help, it is raised again
            return _passing(rows, fn(_stand_in(source.spec, (), dict(zip(columns, values)).get, whole)))
        return _passing(rows, fn(source.take(rows)))

    return _kept_rows(source, Data.of(list(columns.values())), kept)


def _kept_rows(source: Reader, read: Reader, kept: Callable[[np.ndarray, Tree], np.ndarray]) -> Subset:
    """The rows of `source` that `kept(rows, batch)` gives, for each batch of `read`."""
    blocks = sweep("Filtering", read, lambda rows, batch: kept(rows, read.unshared(batch)))
    return Subset(source, np.concatenate([NO_ROWS, *blocks]))


def _rows_that_fit(source: Reader) -> int:
    """Few enough to be read whole, if `fn` wants more of them than it seemed to."""
    leaves = jax.tree.leaves(source.spec)
    if source.computes or any(leaf.ragged or leaf.dtype == object for leaf in leaves):
        return CALL_ROWS
    return max(1, _WHOLE_BYTES // max(1, sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)))


def _passing(rows: np.ndarray, mask: Any) -> np.ndarray:
    if (mask := np.asarray(mask)).dtype != bool or mask.shape != rows.shape:
        raise ValueError(
            f"where's fn must return {len(rows)} bools for as many rows, not {mask.dtype}{list(mask.shape)}."
        )
    return rows[mask]


def _columns_asked_for(source: Reader, fn: Callable[[Tree], ArrayLike]) -> dict[Path, Reader]:
    """Those that `fn` looks up, unless it does anything else with its batch. It sees no row, since it may note them."""
    if not len(source) or type(spec := known_spec(source)) not in _CONTAINERS:
        return {}
    columns, other_uses = dict[Path, Reader](), []

    def get(path: Path) -> Tree:
        columns[path] = functools.reduce(lambda reader, name: reader.column(name), path, source)
        return columns[path].take(NO_ROWS)

    def whole() -> Tree:
        other_uses.append(True)
        return source.take(NO_ROWS)

    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        if np.shape(fn(_stand_in(spec, (), get, whole))) == (0,) and not other_uses:
            return columns
    return {}


def _stand_in(spec: Tree, path: Path, get: Callable[[Path], Tree], whole: Callable[[], Tree]) -> Any:
    """The part of a batch at `path`. `get` gives the columns that have been read, and None for others."""

    def real() -> Tree:
        return functools.reduce(operator.getitem, path, whole())

    def item(name: Any) -> Any:
        return real()[name] if isinstance(name, slice) else _stand_in(spec[name], (*path, name), get, whole)

    if type(spec) in _CONTAINERS:
        return _Container(item, real)
    return real() if (values := get(path)) is None else values


class _Container:
    """Gives each `item` by itself. Any other use goes to the `real` dict or tuple."""

    def __init__(self, item: Callable[[Any], Any], real: Callable[[], Tree]) -> None:
        self._parts = item, real

    def __getattribute__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_parts")[1](), name)

    def __getitem__(self, name: Any) -> Any:
        return object.__getattribute__(self, "_parts")[0](name)

    # Python looks for these on the class. On the object, they are the real one's.
    def __len__(self) -> int:
        return self.__len__()

    def __iter__(self) -> Iterator[Any]:
        return self.__iter__()

    def __repr__(self) -> str:
        return self.__repr__()
