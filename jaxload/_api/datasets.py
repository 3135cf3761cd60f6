"""Views that need an order as well as data."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from jaxload._arrays import Tree
from jaxload._order.hashing import PERMUTE_WORDS, permute
from jaxload._order.keys import Key, Stream
from jaxload._order.mixture import Schedule
from jaxload._order.weighted import checked_weights
from jaxload._read.data import Data
from jaxload._read.source import Source
from jaxload._read.views import Picked, joined

_LISTED = 2**24  # rows up to which a split's ids are computed once and kept


@dataclasses.dataclass(frozen=True, repr=False)
class Mix:
    source: Source
    sizes: list[int]
    schedule: Schedule
    remedy: ClassVar = "A mix has no epochs: pass it whole to step_iter, and apply views to its sets before mixing."

    def __repr__(self) -> str:
        return f"<mix of {len(self.sizes)} sets>"


def mix(datas: Sequence[Tree], weights: Any) -> Mix:
    """Draw from several datasets in proportion to `weights`, for `step_iter`. Each goes through its own epochs.

    `weights` may be a schedule, `{rows drawn: weights}`.

    Examples:
        >>> mixed = jaxload.mix([np.zeros(10, int), np.ones(1000, int)], [3, 1])
        >>> int(next(jaxload.step_iter(key, mixed, 100)).sum())
        25
    """
    if not isinstance(datas, list | tuple) or not datas:
        raise TypeError(f"mix takes a non-empty list of datasets, not {datas!r:.80}.")
    sets = [Data(data) for data in datas]
    sizes = [len(each) for each in sets]
    if 0 in sizes:
        raise ValueError(f"Set {sizes.index(0)} of the mix has no rows. Check its path or filter, or leave it out.")
    return Mix(joined(sets, [f"set {index}" for index in range(len(sets))]), sizes, Schedule(weights, len(sets)))


def split_rows(key: jax.Array | None, data: Tree, fractions: Sequence[float]) -> list[Source]:
    """Split `data` into disjoint views, fixed by the key. With `key=None` they are contiguous, as time series need.

    Examples:
        >>> train, test = jaxload.split_rows(key, range(10), [0.8, 0.2])
        >>> len(train), len(test)
        (8, 2)
    """
    source, shares = Data(data), checked_weights("fractions", fractions)
    if not math.isclose(shares.sum(), 1, abs_tol=1e-6):
        raise ValueError(f"fractions must add up to 1, but {shares.tolist()} add up to {shares.sum():g}.")
    n = len(source)
    bounds = [0, *(min(n, round(n * share)) for share in (np.cumsum(shares) / shares.sum())[:-1].tolist()), n]
    words = None if key is None else Key.of(key).words(Stream.SPLITS, PERMUTE_WORDS)

    def view(start: int, stop: int, share: float) -> Source:
        if share and n and start == stop:
            raise ValueError(f"The fraction {share:g} of {n} rows is no row. Use more data or a larger fraction.")
        if words is None:
            return Picked(source, stop - start, lambda rows: rows + start)
        if n > _LISTED:
            return Picked(source, stop - start, lambda rows: permute(words, rows + start, n))
        # In stored order, so that reading a split without a shuffle still reads its files from start to end.
        spans = [np.arange(first, min(first + 2**16, stop)) for first in range(start, max(stop, start + 1), 2**16)]
        ids = np.sort(np.concatenate([permute(words, span, n) for span in spans]))
        return Picked(source, stop - start, ids.take)

    return list(map(view, bounds, bounds[1:], shares.tolist()))
