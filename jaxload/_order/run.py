"""An order bound to a key and a length: every epoch of one run."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxload._arrays import Array, Tree, extremes, groups, namespace
from jaxload._order.keys import THREEFRY, Key
from jaxload._order.orders import Order, Sampled, Sorted, Stored, Tabled, choose
from jaxload._order.table import epoch_tables, epochs_at_once

_NO_KEY = Key(np.zeros(2, np.uint32), THREEFRY)
_FIRST_ORDERS, _MOST_ORDERS = 2, 16  # to make for one span; short epochs would otherwise need thousands
_SHORT_EPOCH = 2**11  # rows; below this, a key for each position costs less than a call for each epoch


class Run:
    """Rows and example keys at (epoch, position).

    With `on_device`, rows are computed by JAX and never reach the host.
    """

    _first_span = _longest_span = 2**15  # enough to hide Python's cost, and few enough to stay in the processor's cache

    def __init__(self, key: Key | None, shuffle: Any, n: int, epoch: Array = 0, on_device: bool = False) -> None:
        self.key, self.n, self.order = key, n, choose(shuffle, n)
        self.on_device = on_device
        self._order_key = Key(jnp.asarray(key.data), key.impl) if key and on_device else key
        if key is None and not isinstance(self.order, Stored):
            raise TypeError("Shuffling needs a key. Pass jax.random.key(seed), or shuffle=False.")
        self._latest: tuple[int, Tree] | None = None
        self._sampled = isinstance(self.order, Sampled)
        self._sorted_on_host = not on_device and isinstance(self.order, Sorted)
        # Such tables come in blocks of this many epochs. To the private methods, a block is one long epoch.
        self._block = epochs_at_once(key, n) if key and self._sorted_on_host else 1
        self.length = len(self._prepare(epoch)) if self._sampled else n
        self._short = key is not None and key.in_numpy and self.length < _SHORT_EPOCH
        self._keyed_on_host = not (on_device or isinstance(self.order, Tabled | Stored))

    @property
    def rows_per_order(self) -> float:
        """How many positions are served each time that an order is made."""
        if self._keyed_on_host and self._short:
            return _SHORT_EPOCH
        return math.inf if isinstance(self.order, Stored) else max(1, self.length) * self._block

    def spans(self) -> tuple[int, int]:
        """How many positions to ask for at first, and at most."""
        each = self.rows_per_order
        return int(min(self._first_span, _FIRST_ORDERS * each)), int(min(self._longest_span, _MOST_ORDERS * each))

    def rows(self, epochs: Array, positions: Array) -> Array:
        """`epochs` is one epoch, which may be traced, or a NumPy array of the epoch at each position."""
        if not positions.size:
            return positions
        if self._keyed_on_host and (keys := self._key_for_each(epochs)):
            return self.order.rows(self.order.prepare(keys, self.n), positions, self.n)
        if self._block > 1:
            blocks = epochs // self._block
            epochs, positions = blocks, positions + (epochs - blocks * self._block) * self.n
        return _by_epoch(self._rows, epochs, positions)

    def example_keys(self, epochs: Array, positions: Array) -> Array:
        if keys := self._key_for_each(epochs):
            return keys.examples(positions)
        key = self.key
        return key and _by_epoch(lambda epoch, some: key.at_epoch(epoch).examples(some), epochs, positions)

    def signature(self, position: int) -> Any:
        """Whatever decides the rows before `position` of the endless run."""
        return self._signature

    @functools.cached_property
    def _signature(self) -> Any:
        return self.n, self.order.signature(self.key or _NO_KEY, self.n)

    def _key_for_each(self, epochs: Array) -> Key | None:
        """Each position's key, if that is the quicker way through `epochs`."""
        if not (self.key and self._short and isinstance(epochs, np.ndarray) and epochs.size):
            return None
        first, last = extremes(epochs)
        return self.key.at_epochs(epochs) if first < last else None

    def _rows(self, epoch: Array, positions: Array) -> Array:
        prepared = self._prepare(epoch)
        if self._sampled and len(prepared) != self.length:
            raise ValueError(
                f"The sampler gave {len(prepared)} rows for epoch {epoch} and {self.length} for another. "
                "Make it return the same number every time."
            )
        if not (self._sorted_on_host or self._sampled) and namespace(*jax.tree.leaves(prepared)) is jnp:
            return _compiled_rows(self.order, prepared, positions, self.n)
        return self.order.rows(prepared, positions, self.n)

    def _prepare(self, epoch: Array) -> Tree:
        if not isinstance(epoch, int):
            return self._prepared(epoch)
        latest = self._latest  # read once, since another thread may replace it
        if latest is None or latest[0] != epoch:
            latest = self._latest = epoch, self._prepared(epoch)
        return latest[1]

    def _prepared(self, epoch: Array) -> Tree:
        key = self._order_key
        if key is None or isinstance(self.order, Stored):
            return None
        if self._sorted_on_host:
            return epoch_tables(key, epoch, self.n)
        return self.order.prepare(key.at_epoch(epoch), self.n)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _compiled_rows(order: Order, prepared: Tree, positions: Array, n: int) -> jax.Array:
    return order.rows(prepared, positions, n)


def _by_epoch(fn: Callable[[Any, Array], Array], epochs: Array, positions: Array) -> Array:
    if not isinstance(epochs, np.ndarray):
        return fn(epochs, positions)
    flat, result = positions.ravel(), None
    for epoch, places in groups(epochs.ravel()):
        values = np.asarray(fn(epoch, flat[places]))
        if result is None:
            result = np.empty((len(flat), *values.shape[1:]), values.dtype)
        result[places] = values
    assert result is not None
    return result.reshape(*positions.shape, *result.shape[1:])
