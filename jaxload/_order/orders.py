"""The interface of an order, and the orders behind `True`, `False`, `"indexed"` and a user's sampler."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Array, Tree, row_ids
from jaxload._checks import Tracer
from jaxload._order.hashing import PERMUTE_WORDS, permute
from jaxload._order.keys import Key, Stream
from jaxload._order.table import MOST_ROWS, table


class Order(abc.ABC):
    """Which of n rows stand at given positions of an epoch. Every method has one body for NumPy and JAX."""

    def prepare(self, key: Key, n: int) -> Tree:
        """What `rows` needs for the epoch that has this key."""
        return key.words(Stream.ROWS, PERMUTE_WORDS)

    @abc.abstractmethod
    def rows(self, prepared: Tree, positions: Array, n: int) -> Array: ...

    def check(self, n: int) -> None:
        """Raise if this order cannot take n rows."""
        if 0 < n < self.lanes:
            raise ValueError(f"{n} rows cannot fill {self.lanes} shards. Pass shuffle=True, or fewer shards.")

    def signature(self, key: Key, n: int) -> Any:
        """Whatever, beside the key and n, decides this order's values."""
        return repr(self)

    @property
    def lanes(self) -> int:
        """Position p belongs to lane `p % lanes`, and each lane fills its own slice of a batch."""
        return 1

    @property
    def fixed_lanes(self) -> int:
        """`lanes`, if lane s always keeps to the s-th share of the data. Otherwise 1."""
        return 1

    @property
    def locality(self) -> tuple[int | None, int]:
        """The `block` and `window` of a reader's `Hints`."""
        return None, 0


@dataclasses.dataclass(frozen=True)
class Stored(Order):
    """No shuffle."""

    def prepare(self, key: Key, n: int) -> None:
        return None

    def rows(self, prepared: None, positions: Array, n: int) -> Array:
        return positions

    @property
    def locality(self) -> tuple[int | None, int]:
        return 0, 0


@dataclasses.dataclass(frozen=True)
class Indexed(Order):
    """A keyed bijection, computed only at the positions that are wanted."""

    def rows(self, prepared: Array, positions: Array, n: int) -> Array:
        return permute(prepared, positions, n)


class Tabled(Order):
    """An order that is computed whole for each epoch."""

    def rows(self, prepared: Array, positions: Array, n: int) -> Array:
        return prepared.take(positions)


@dataclasses.dataclass(frozen=True)
class Sorted(Tabled):
    """`jax.random.permutation`, which sorts by random bits."""

    def prepare(self, key: Key, n: int) -> Array:
        return table(key, n)

    def signature(self, key: Key, n: int) -> Any:
        # JAX's settings change these values. A short table shows that as well as the real one.
        return "Sorted", table(key, 16).tolist()


@dataclasses.dataclass(frozen=True, eq=False)
class Sampled(Tabled):
    """The row ids that a user's function gives."""

    sampler: Callable[[jax.Array, int], Any]

    def prepare(self, key: Key, n: int) -> Array:
        rows = self.sampler(key.typed(), n)
        if np.ndim(rows) != 1:
            raise ValueError(f"A sampler must return a flat array of row ids, not one of shape {np.shape(rows)}.")
        if isinstance(rows, Tracer):
            return rows
        rows = row_ids("A sampler's results", rows, n).copy()
        return rows if key.on_host else jax.numpy.asarray(rows)

    def signature(self, key: Key, n: int) -> Any:
        rows = self.prepare(key.at_epoch(0), n)
        return "Sampled", len(rows), rows[:: max(1, len(rows) // 64)].tolist()


def choose(shuffle: Any, n: int) -> Order:
    """The order that a `shuffle=` argument stands for."""
    if isinstance(shuffle, Order):
        shuffle.check(n)
        return shuffle
    if isinstance(shuffle, bool | np.bool_):
        return Stored() if not shuffle else Sorted() if n <= MOST_ROWS else Indexed()
    if isinstance(shuffle, str) and shuffle == "indexed":
        return Indexed()
    if callable(shuffle) and not isinstance(shuffle, type):
        return Sampled(shuffle)
    raise ValueError(
        'shuffle must be True, False, "indexed", a LocalShuffle(...), BlockShuffle(...) or Weighted(...), a function '
        f"f(epoch_key, n) or, for epoch_iter and step_iter, Buckets(...); not {shuffle!r}."
    )
