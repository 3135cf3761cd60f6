"""`where`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from jaxload._arrays import NO_ROWS, Tree
from jaxload._checks import checked_function
from jaxload._source.computed import known_spec
from jaxload._source.data import Data, as_reader
from jaxload._source.reader import Reader
from jaxload._source.source import Source
from jaxload._source.sweep import sweep
from jaxload._views.picking import Subset

type Path = tuple[Any, ...]  # the names or places that lead to a column

_CONTAINERS = dict, tuple, list
_MOST_COLUMNS = 16  # each is first read on its own, to learn which are wanted


def where(data: Tree, fn: Callable[[Tree], ArrayLike]) -> Source:
    """View the rows of `data` for which `fn(batch)` is true. It reads the data once, now, and keeps only row ids.

    If `fn` only looks columns up, as `batch["label"]` does, no others are read.

    Examples:
        >>> jaxload.where(range(10), lambda x: x % 3 == 0)[:]
        array([0, 3, 6, 9])
    """
    source, fn = as_reader(data), checked_function("where's fn", fn)
    if columns := _columns_asked_for(source, fn):
        some, spec = Data.of(list(columns.values())), source.spec
        with contextlib.suppress(_WantsMore):  # than it did of the first rows
            return Subset(source, _passing(some, lambda batch: _by_name(fn, spec, dict(zip(columns, batch)).get)))
    return Subset(source, _passing(source, fn))


def _passing(source: Reader, fn: Callable[[Tree], ArrayLike]) -> np.ndarray:
    def kept(rows: np.ndarray, batch: Tree) -> np.ndarray:
        mask = np.asarray(fn(source.unshared(batch)))
        if mask.dtype != bool or mask.shape != rows.shape:
            raise ValueError(
                f"where's fn must return {len(rows)} bools for as many rows, not {mask.dtype}{list(mask.shape)}."
            )
        return rows[mask]

    return np.concatenate([NO_ROWS, *sweep("Filtering", source, kept)])


def _columns_asked_for(source: Reader, fn: Callable[[Tree], ArrayLike]) -> dict[Path, Reader]:
    """Those that `fn` looks up in the first rows, unless it does anything else with its batch."""
    if not len(source) or type(spec := known_spec(source)) not in _CONTAINERS:
        return {}
    rows, columns = source.first_rows(), dict[Path, Reader]()

    def get(path: Path) -> Tree:
        columns[path] = functools.reduce(lambda reader, name: reader.column(name), path, source)
        return columns[path].take(rows) if len(columns) <= _MOST_COLUMNS else None

    with contextlib.suppress(_WantsMore):
        return columns if _by_name(fn, spec, get).shape == rows.shape else {}
    return {}


def _by_name(fn: Callable[[Tree], ArrayLike], spec: Tree, get: Callable[[Path], Tree]) -> np.ndarray:
    def part(spec: Tree, path: Path) -> Any:
        if type(spec) in _CONTAINERS:
            return _StandIn(lambda name: part(spec[name], (*path, name)))
        with contextlib.suppress(Exception):
            if (values := get(path)) is not None:
                return values
        raise _WantsMore

    try:
        return np.asarray(fn(part(spec, ())))
    except Exception:  # if a real batch does not help, it is raised again then
        raise _WantsMore from None


class _WantsMore(BaseException):
    """The function needs a real batch. It is no `Exception`, so that the function does not catch it."""


class _StandIn:
    """For a dict or tuple of which only some columns are read. It can only be indexed."""

    def __init__(self, get: Callable[[Any], Tree]) -> None:
        self._get = functools.cache(get)

    def __getitem__(self, name: Any) -> Tree:
        if isinstance(name, slice):
            raise _WantsMore
        return object.__getattribute__(self, "_get")(name)

    def __getattribute__(self, *_: Any) -> NoReturn:
        raise _WantsMore

    __repr__ = __len__ = __iter__ = __setitem__ = __getattribute__
