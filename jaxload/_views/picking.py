"""Views of some of the rows."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxload._arrays import NO_ROWS, Tree, extremes, row_ids, spans
from jaxload._hints import Hints
from jaxload._order.hashing import PERMUTE_WORDS, permute
from jaxload._order.keys import Key, Stream
from jaxload._order.weighted import checked_weights
from jaxload._source.data import as_reader
from jaxload._source.reader import Reader, Span
from jaxload._source.rearranged import Rearranged
from jaxload._source.source import Source

_LISTED = 2**24  # rows up to which a split's ids are computed once and kept


@dataclasses.dataclass(frozen=True, eq=False)
class _Scattered:
    """`count` ids from place `start` of a keyed permutation of `n`. It is indexed like an array."""

    words: np.ndarray
    start: int
    count: int
    n: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        return permute(self.words, places + self.start, self.n)


class Subset(Rearranged):
    """Row i is row `ids[i]` of the source."""

    def __init__(self, source: Reader, ids: range | np.ndarray | _Scattered) -> None:
        super().__init__(source)
        self._ids = ids

    def __len__(self) -> int:
        return len(self._ids)

    @functools.cached_property
    def spec(self) -> Tree:
        return self.sources[0].spec

    def _picked(self, rows: np.ndarray) -> np.ndarray:
        return rows * self._ids.step + self._ids.start if isinstance(self._ids, range) else self._ids[rows]

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        return self.sources[0].read(self._picked(rows), hints)

    def runs(self, starts: np.ndarray, length: int, hints: Hints) -> Tree:
        if isinstance(self._ids, range) and self._ids.step == 1:
            return self.sources[0].runs(self._picked(starts), length, hints)
        return super().runs(starts, length, hints)

    def examples(self, rows: np.ndarray, hints: Hints) -> Callable[[int], Tree]:
        return self.sources[0].examples(self._picked(rows), hints)

    def lengths(self) -> np.ndarray | None:
        lengths = self.sources[0].lengths()
        return None if lengths is None else lengths[self._picked(np.arange(len(self)))]

    def stored_values(self) -> tuple[Reader, np.ndarray] | None:
        stored = self.sources[0].stored_values()
        return stored and (stored[0], stored[1][self._picked(np.arange(len(self)))])

    def over(self, sources: Sequence[Reader]) -> Reader:
        return Subset(sources[0], self._ids)

    def inputs(self, start: int, stop: int) -> Iterable[Span]:
        if start == stop or (isinstance(self._ids, _Scattered) and stop - start > 1):
            return [Span(self.sources[0], 0, len(self.sources[0]) * (start < stop))]
        listed = isinstance(self._ids, np.ndarray)
        low, high = extremes(self._ids[start:stop] if listed else self._picked(np.array([start, stop - 1])))  # type: ignore
        return [Span(self.sources[0], low, high + 1)]

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        ids = self._ids
        return [ids.words, ids.start + start, stop - start] if isinstance(ids, _Scattered) else [ids[start:stop]]


def subset(data: Tree, rows: ArrayLike | range | slice) -> Source:
    """View the given rows of `data`: an array of ids, a range or a slice.

    Examples:
        >>> jaxload.subset(range(10, 20), [5, 0])[:]
        array([15, 10])
    """
    source = as_reader(data)
    span = range(len(source))[rows] if isinstance(rows, slice) else rows
    if isinstance(span, range):
        row_ids("subset's rows", [*span[:1], *span[-1:]], len(source))
        return Subset(source, span)
    ids = row_ids("subset's rows", rows, len(source)).copy()
    if ids.ndim != 1:
        raise ValueError(f"subset's rows must be a flat array of ids, not of shape {ids.shape}.")
    return Subset(source, ids)


def split_rows(key: jax.Array | None, data: Tree, fractions: Sequence[float]) -> list[Source]:
    """Split `data` into disjoint views, fixed by the key. With `key=None` they are contiguous, as time series need.

    Examples:
        >>> train, test = jaxload.split_rows(key, range(10), [0.8, 0.2])
        >>> len(train), len(test)
        (8, 2)
    """
    source, shares = as_reader(data), checked_weights("fractions", fractions)
    if not math.isclose(shares.sum(), 1, abs_tol=1e-6):
        raise ValueError(f"fractions must add up to 1, but {shares.tolist()} add up to {shares.sum():g}.")
    n = len(source)
    bounds = [0, *(min(n, round(n * share)) for share in (np.cumsum(shares) / shares.sum())[:-1].tolist()), n]
    words = None if key is None else Key.of(key).words(Stream.SPLITS, PERMUTE_WORDS)

    def view(start: int, stop: int, share: float) -> Source:
        if share and n and start == stop:
            raise ValueError(f"The fraction {share:g} of {n} rows is no row. Use more data or a larger fraction.")
        if words is None:
            return Subset(source, range(start, stop))
        ids = _Scattered(words, start, stop - start, n)
        if n > _LISTED:
            return Subset(source, ids)
        # In stored order, so that reading a split without a shuffle still reads its files from start to end.
        return Subset(source, np.sort(np.concatenate([NO_ROWS, *(ids[some] for some in spans(len(ids), 2**16))])))

    return list(map(view, bounds, bounds[1:], shares.tolist()))
