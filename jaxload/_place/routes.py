"""How one leaf of a group of batches reaches its devices.

`send` runs on a reader thread, and only copies. `split` runs on the consumer's, and may communicate.
"""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxload._arrays import Array
from jaxload._checks import config
from jaxload._order.keys import is_key
from jaxload._place import transfer
from jaxload._place.gather import gatherer, home_of, is_beside
from jaxload._place.shardings import Target, cut, stacked
from jaxload._place.transfer import device_dtype, fits_device, narrow, put
from jaxload._plan.layout import Layout, Shape
from jaxload._read.source import NO_ROWS, take_rows

# Bytes of a batch, on each device, up to which another copy costs less than a dispatch of its own.
_STACKED = 2**15
_COPIED = 3 * 2**17


class Trip(NamedTuple):
    """What all the leaves of a group have in common."""

    layout: Layout
    stack: int  # batches that one dispatch may serve
    few_kinds: bool  # whether a program for each shape of leaf is worth compiling
    lanes: int
    compiled: bool  # whether compiled code of ours is next to see the batches
    device: Any  # the default one


class Route(abc.ABC):
    def __init__(self, shape: Shape, dtype: Any, target: Target, trip: Trip) -> None:
        self.shape, self.dtype, self.target, self.trip = shape, dtype, target, trip

    @property
    def spec(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=self.target)

    @abc.abstractmethod
    def send(self, leaf: Array, rows: Array) -> list[Any]:
        """A piece for each stack of batches. `leaf` is a flat block of rows, or a whole `jax.Array`."""

    @abc.abstractmethod
    def split(self, piece: Any) -> Sequence[Array]:
        """One array for each batch."""


def _stacks(block: Array, stack: int) -> list[Array]:
    return [block] if len(block) <= stack else [block[at : at + stack] for at in range(0, len(block), stack)]


def route(leaf: Array, target: Target, trip: Trip, name: Callable[[], str]) -> Route:
    if isinstance(leaf, np.ndarray):
        return Upload(leaf, target, trip, name) if fits_device(leaf.dtype) else Stay(leaf, trip)
    device = transfer.a_device(leaf.sharding)
    if leaf.sharding.num_devices == 1 and transfer.shares_host_memory(device) and not is_key(leaf):
        elsewhere = leaf.committed or device != trip.device
        own = home_of(leaf, len(trip.layout.shape)) or leaf.sharding
        return HostGather(leaf, target or (own if elsewhere else None), trip, name)
    return Gather(leaf, target, trip, name)


class Stay(Route):
    """A leaf that no device can hold."""

    def __init__(self, leaf: np.ndarray, trip: Trip) -> None:
        super().__init__(trip.layout.slots.shape + leaf.shape[1:], leaf.dtype, None, trip)

    def send(self, leaf: Array, rows: Array) -> list[Any]:
        return _stacks(leaf.reshape(len(rows), *self.shape), self.trip.stack)

    def split(self, piece: Any) -> Sequence[Array]:
        return _batches(piece)


class Upload(Route):
    """A piece is a stack of small batches as one array, or a list of large ones."""

    def __init__(self, leaf: Array, target: Target, trip: Trip, name: Callable[[], str]) -> None:
        dtype = device_dtype(leaf.dtype) if isinstance(leaf, np.ndarray) else leaf.dtype
        super().__init__(trip.layout.shape + leaf.shape[1:], dtype, target, trip)
        self.name, self.held = name, trip.layout.slots.shape + leaf.shape[1:]
        try:
            size = math.prod(self.shape if target is None else target.shard_shape(self.shape)) * dtype.itemsize
        except Exception as error:
            raise ValueError(
                f"{name()} has batches of shape {self.shape}, which {target} cannot split evenly."
            ) from error
        on_host = transfer.shares_host_memory(trip.device if target is None else transfer.a_device(target))
        self.stacking = trip.few_kinds and trip.stack > 1 and size <= _STACKED
        # Copies start early, to overlap the step. For a CPU's many small batches that would only contest the GIL.
        self.early = not on_host or trip.stack == 1
        self.put: Callable[[Any], Any] = functools.partial(_put, target, trip.layout)
        if target is None and on_host and not config.jax_disable_jit:
            # Compiled code takes NumPy arguments faster than `put` does.
            if trip.compiled or self.stacking:
                self.put = lambda piece: piece
            elif size <= _COPIED:
                self.put = _copy

    def send(self, leaf: Array, rows: Array) -> list[Any]:
        if isinstance(leaf, np.ndarray):
            leaf = narrow(leaf, self.dtype, self.name)
        stacks = _stacks(leaf.reshape(len(rows), *self.held), self.trip.stack)
        pieces = stacks if self.stacking else list(map(_batches, stacks))
        return list(map(self.put, pieces)) if self.early else pieces

    def arrived(self, piece: Any) -> Any:
        """`piece`, ready to be an argument of compiled code."""
        return piece if self.early else self.put(piece)

    def split(self, piece: Any) -> Sequence[Array]:
        piece = self.arrived(piece)
        if not self.stacking:
            return piece
        if self.trip.compiled and isinstance(piece, np.ndarray):
            return _batches(piece)
        return _unstacker(self.target)(piece)


class HostGather(Upload):
    """A `jax.Array` on one CPU device lies in host memory, where NumPy gathers it faster than XLA does."""

    def send(self, leaf: Array, rows: Array) -> list[Any]:
        return super().send(take_rows(np.asarray(leaf), np.asarray(rows)), rows)


class Gather(Route):
    """A `jax.Array`, gathered on its devices. Only row ids travel, unless the batch must lie elsewhere."""

    def __init__(self, array: jax.Array, target: Target, trip: Trip, name: Callable[[], str]) -> None:
        self.array, rank = array, len(trip.layout.shape)
        self.moving = not is_beside(array, target) and target is not None
        self.onward = Upload(array, target or home_of(array, rank), trip, name)
        super().__init__(self.onward.shape, array.dtype, self.onward.target, trip)
        self.ids = Upload(NO_ROWS, cut(self.target, rank), trip._replace(compiled=True), name)

    def send(self, leaf: Array, rows: Array) -> list[Any]:
        return _stacks(rows, self.trip.stack) if self.moving else self.ids.send(rows, rows)

    def split(self, piece: Any) -> Sequence[Array]:
        if self.moving:
            (gathered,) = self.onward.send(gatherer(None)(self.array, piece), piece)
            return self.onward.split(gathered)
        rows = self.ids.arrived(piece)
        if isinstance(rows, list):
            return [gatherer(self.target, self.trip.lanes)(self.array, each) for each in rows]
        return gatherer(self.target, self.trip.lanes, several=True)(self.array, rows)


def _batches(stack: Array) -> list[Array]:
    # Iterating over a NumPy array ends in an exception, which takes longer than a few batches.
    return [stack[index] for index in range(len(stack))] if isinstance(stack, np.ndarray) else list(stack)


def _put(target: Target, layout: Layout, piece: Any) -> Any:
    if not isinstance(piece, list):
        return put(piece, stacked(target), layout, 1)
    return jax.device_put(piece) if target is None else [put(batch, target, layout) for batch in piece]


@jax.jit
def _copy(arrays: Any) -> Any:
    return arrays


@functools.lru_cache(maxsize=256)
def _unstacker(target: Target) -> Callable[[Array], list[jax.Array]]:
    return jax.jit(lambda stack: list(jnp.unstack(stack)), out_shardings=target)
