"""An order bound to a key and a length: every epoch of one run."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxload._arrays import Array, Tree, groups
from jaxload._order.keys import Key
from jaxload._order.orders import Order, Sampled, Stored, choose

_NO_KEY = Key(np.zeros(2, np.uint32), "threefry2x32")


class Run:
    """Rows and example keys at (epoch, position).

    With `on_device`, rows are computed by JAX and never reach the host.
    """

    def __init__(self, key: Key | None, shuffle: Any, n: int, epoch: Array = 0, on_device: bool = False) -> None:
        self.key, self.n, self.order = key, n, choose(shuffle, n)
        self.on_device = on_device
        self._order_key = Key(jnp.asarray(key.data), key.impl) if key and on_device else key
        if key is None and not isinstance(self.order, Stored):
            raise TypeError("Shuffling needs a key. Pass jax.random.key(seed), or shuffle=False.")
        self._latest: tuple[int, Tree] | None = None
        self.length = n
        if isinstance(self.order, Sampled):
            self.length = len(self._prepare(epoch))

    def rows(self, epochs: Array, positions: Array) -> Array:
        """`epochs` is one epoch, which may be traced, or a NumPy array of the epoch at each position."""
        if not positions.size:
            return positions
        if not self.on_device or not isinstance(epochs, np.ndarray):
            return _by_epoch(self._rows, epochs, positions)
        # JAX compiles for each shape, so every epoch is given all the positions.
        rows = positions
        for epoch in np.unique(epochs).tolist():
            here = epochs == epoch
            rows = jnp.where(here, self._rows(epoch, np.where(here, positions, 0)), rows)
        return rows

    def example_keys(self, epochs: Array, positions: Array) -> Array:
        key = self.key
        return key and _by_epoch(lambda epoch, some: key.at_epoch(epoch).examples(some), epochs, positions)

    def signature(self, position: int) -> Any:
        """Whatever decides the rows before `position` of the endless run."""
        return self._signature

    @functools.cached_property
    def _signature(self) -> Any:
        return self.n, self.order.signature(self.key or _NO_KEY, self.n)

    def _rows(self, epoch: Array, positions: Array) -> Array:
        prepared = self._prepare(epoch)
        if isinstance(self.order, Sampled) and len(prepared) != self.length:
            raise ValueError(
                f"The sampler gave {len(prepared)} rows for epoch {epoch} and {self.length} for another. "
                "Make it return the same number every time."
            )
        in_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(prepared))
        if in_jax and not isinstance(self.order, Sampled):
            return _compiled_rows(self.order, prepared, positions, self.n)
        return self.order.rows(prepared, positions, self.n)

    def _prepare(self, epoch: Array) -> Tree:
        if self._order_key is None or isinstance(self.order, Stored):
            return None
        if not isinstance(epoch, int):
            return self.order.prepare(self._order_key.at_epoch(epoch), self.n)
        latest = self._latest  # read once, since another thread may replace it
        if latest is None or latest[0] != epoch:
            latest = self._latest = epoch, self.order.prepare(self._order_key.at_epoch(epoch), self.n)
        return latest[1]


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
