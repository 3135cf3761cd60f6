"""Runs of consecutive rows, each as one row."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxload._arrays import NO_ROWS, Tree, locate, offsets
from jaxload._checks import checked_int
from jaxload._hints import Hints
from jaxload._source.data import as_reader
from jaxload._source.reader import Reader, Span
from jaxload._source.rearranged import Rearranged
from jaxload._source.source import Source
from jaxload._source.spec import LeafSpec
from jaxload._source.sweep import sweep


class Windows(Rearranged):
    """Windows within episodes, which begin at the rows `bounds[:-1]`."""

    def __init__(self, source: Reader, length: int, stride: int, bounds: np.ndarray) -> None:
        super().__init__(source)
        self._length, self._stride, self._bounds = length, stride, bounds
        if source.computes:  # windows that overlap share their rows
            self.returns_views = self.shares_objects = True
        self._starts = offsets(np.maximum(0, (np.diff(bounds) - length) // stride + 1))

    def __len__(self) -> int:
        return int(self._starts[-1])

    @functools.cached_property
    def spec(self) -> Tree:
        def window(leaf: LeafSpec) -> LeafSpec:
            return (
                LeafSpec((self._length,), np.dtype(object))
                if leaf.ragged
                else LeafSpec((self._length, *leaf.shape), leaf.dtype)
            )

        return jax.tree.map(window, self.sources[0].spec)

    def _first_rows(self, rows: np.ndarray) -> np.ndarray:
        episodes, within = locate(self._starts, rows)
        return self._bounds[episodes] + within * self._stride

    def _under(self, hints: Hints) -> Hints:
        return hints.scaled(self._stride)._replace(batch=min(2**62, hints.batch * self._length))

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        return self.sources[0].runs(self._first_rows(rows), self._length, self._under(hints))

    def over(self, sources: Sequence[Reader]) -> Reader:
        return Windows(sources[0], self._length, self._stride, self._bounds)

    def inputs(self, start: int, stop: int) -> Iterable[Span]:
        first, last = self._first_rows(np.array([start, stop - 1])).tolist() if start < stop else (0, -self._length)
        return [Span(self.sources[0], first, last + self._length)]

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        low, high = self._starts.searchsorted([start, stop], "right")
        return self._length, self._stride, self._bounds[low:high][:-1]


def windows(data: Tree, length: int, stride: int | None = None, *, groups: Tree = None) -> Source:
    """View each run of `length` rows as one row. Runs start `stride` apart, `length` by default; a short end is left.

    `groups` has an id for each row, such as its episode's. No window then crosses a place where the id changes.

    Examples:
        >>> jaxload.windows(range(7), 3, stride=2)[:]
        array([[0, 1, 2],
               [2, 3, 4],
               [4, 5, 6]])
        >>> jaxload.windows(range(5), 2, stride=1, groups=np.array([0, 0, 1, 1, 1]))[:].tolist()
        [[0, 1], [2, 3], [3, 4]]
    """
    source, length = as_reader(data), checked_int("windows' length", length, 1)
    step = length if stride is None else checked_int("windows' stride", stride, 1)
    bounds = np.array([0, len(source)]) if groups is None else _episode_bounds(groups, len(source))
    if 0 < (longest := np.diff(bounds).max(initial=0)) < length:
        rows = f"{longest} rows hold" if groups is None else f"The longest group has {longest} rows, which hold"
        raise ValueError(f"{rows} no window of {length}. Pass a shorter length.")
    return Windows(source, length, step, bounds)


def _episode_bounds(groups: Tree, n: int) -> np.ndarray:
    ids = as_reader(np.asarray(groups) if isinstance(groups, list) else groups)
    if len(ids) != n or (n and getattr(ids.spec, "shape", None) != ()):
        raise ValueError(f"groups must have one id for each of the {n} rows, but it is {ids}.")

    def changes(rows: np.ndarray, batch: np.ndarray) -> tuple[int, Any, np.ndarray, Any]:
        return rows.item(0), batch[0], rows[1:][batch[1:] != batch[:-1]], batch[-1]

    bounds, before = [NO_ROWS], None
    for start, first, inside, last in sweep("Finding episodes", ids, changes):
        bounds += [np.array([start])] * bool(not start or first != before) + [inside]
        before = last
    return np.concatenate([*bounds, [n]])
