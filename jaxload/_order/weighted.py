"""Drawing rows with replacement."""

import functools
import zlib
from typing import Any

import numpy as np

from jaxload._arrays import Array, Tree, as_numpy, namespace
from jaxload._order.hashing import HASH_WORDS, hash_pair
from jaxload._order.keys import Key, Stream
from jaxload._order.orders import Order

_MOST_BITS = 20  # for a table of 8 MB


def checked_weights(name: str, weights: Any) -> np.ndarray:
    """A float64 copy of `weights`."""
    if isinstance(weights, dict):
        raise TypeError(f"{name} must be a list or an array of numbers, not the dict {weights!r:.80}.")
    values = np.array(as_numpy(weights), dtype=np.float64)
    if values.ndim != 1 or not len(values):
        raise ValueError(f"{name} must be a flat, non-empty list of numbers, not of shape {values.shape}.")
    if not (values.min() >= 0 and values.max() < np.inf):
        index = np.flatnonzero(~np.isfinite(values) | (values < 0))[0]
        raise ValueError(f"{name} must be finite and not negative, but weight {index} is {values[index]}.")
    if not values.any():
        raise ValueError(f"{name} are all zero. Give at least one a positive weight.")
    return values


class Weighted(Order):
    """Make an epoch of n draws with replacement, each row in proportion to its weight.

    Examples:
        >>> rows, _ = jaxload.epoch_indices(key, 3, 3, epoch=0, shuffle=jaxload.Weighted([0, 1, 0]))
        >>> rows.tolist()
        [[1, 1, 1]]
    """

    def __init__(self, weights: Any) -> None:
        totals = checked_weights("Weighted's weights", weights)
        totals /= totals.max()
        np.cumsum(totals, out=totals)
        totals /= totals[-1]
        # Integer edges up to 2**63 draw alike on every device. They replace the totals in place, to save memory.
        edges = totals.view("<u8")
        for start in range(0, len(totals), 2**16):
            edges[start : start + 2**16] = totals[start : start + 2**16] * 2.0**63
        self._halves = edges.view("<u4")  # low, high, low, high, ...
        # A draw's top bits leave `_choices` rows to search, from one of `_starts` on.
        self._bits = min(len(edges).bit_length() + 1, _MOST_BITS)
        draws = np.arange(2**self._bits + 1, dtype=np.uint64) << (63 - self._bits)
        bounds = edges.searchsorted(np.minimum(draws, 2**63 - 1), "right")
        self._choices = int(np.diff(bounds).max()) + 1
        self._starts = np.minimum(bounds[:-1], len(edges) - self._choices)

    def __repr__(self) -> str:
        return f"Weighted(<{len(self._halves) // 2} weights>)"

    def check(self, n: int) -> None:
        if len(self._halves) != 2 * n:
            raise ValueError(f"Weighted has {len(self._halves) // 2} weights for {n} rows. Give one for each row.")

    @functools.cached_property
    def _checksum(self) -> int:
        return zlib.crc32(self._halves.data)

    def signature(self, key: Key, n: int) -> Any:
        return "Weighted", self._checksum

    def prepare(self, key: Key, n: int) -> Tree:
        return key.words(Stream.DRAWS, HASH_WORDS), *map(namespace(key.data).asarray, (self._halves, self._starts))

    def rows(self, prepared: Tree, positions: Array, n: int) -> Array:
        words, halves, starts = prepared
        high, low = hash_pair(words, positions)
        high >>= 1
        # Bisect for all draws at once, which overlaps their cache misses. Indices count halves.
        found, remaining = 2 * starts.take(high >> (31 - self._bits)).astype(positions.dtype), self._choices
        while remaining > 1:
            step = remaining // 2
            edge = found + (2 * step - 2)
            edge_low, edge_high = halves.take(edge), halves.take(edge + 1)
            beyond = (edge_high < high) | ((edge_high == high) & (edge_low <= low))
            found, remaining = found + beyond.astype(found.dtype) * (2 * step), remaining - step
        return found // 2
