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

_MOST_COLUMNS = 16  # each is first read on its own, to learn which are wanted


def where(data: Tree, fn: Callable[[Tree], ArrayLike]) -> Source:
    """View the rows of `data` for which `fn(batch)` is true. It reads the data once, now, and keeps only row ids.

    If `fn` only looks columns up by name, no others are read.

    Examples:
        >>> jaxload.where(range(10), lambda x: x % 3 == 0)[:]
        array([0, 3, 6, 9])
    """
    source, fn = as_reader(data), checked_function("where's fn", fn)
    if (columns := _columns_asked_for(source, fn)) is not None:
        with contextlib.suppress(_WantsMore):  # than it did of the first rows
            return Subset(source, _passing(columns, lambda batch: _by_name(fn, batch.get)))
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


def _columns_asked_for(source: Reader, fn: Callable[[Tree], ArrayLike]) -> Reader | None:
    """Those that `fn` looks up in the first rows. None if it does anything else with its batch."""
    if not len(source) or type(known_spec(source)) is not dict:
        return None
    rows, columns = source.first_rows(), dict[str, Reader]()

    def get(name: str) -> Tree:
        return columns.setdefault(name, source.column(name)).take(rows) if len(columns) < _MOST_COLUMNS else None

    with contextlib.suppress(_WantsMore):
        if _by_name(fn, get).shape == rows.shape and columns:
            return Data.of(columns)
    return None


def _by_name(fn: Callable[[Tree], ArrayLike], get: Callable[[str], Tree]) -> np.ndarray:
    try:
        return np.asarray(fn(_ByName(get)))
    except Exception:  # if a real batch does not help, it is raised again then
        raise _WantsMore from None


class _WantsMore(BaseException):
    """The function needs a real batch. It is no `Exception`, so that the function does not catch it."""


class _ByName:
    """Stands in for a batch of which only some columns are read. `get` gives None for the others."""

    def __init__(self, get: Callable[[str], Tree]) -> None:
        self._get = functools.cache(get)

    def __getitem__(self, name: str) -> Tree:
        if (values := object.__getattribute__(self, "_get")(name)) is None:
            raise _WantsMore
        return values

    def __getattribute__(self, *_: Any) -> NoReturn:
        raise _WantsMore

    __repr__ = __len__ = __iter__ = __setitem__ = __getattribute__
