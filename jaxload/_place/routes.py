"""How one leaf of a group of batches reaches its devices.

`send` runs on a reader thread, and only copies. `split` runs on the consumer's, and may communicate.
"""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxload._arrays import Array
from jaxload._order.keys import is_key
from jaxload._place import transfer
from jaxload._place.gather import gatherer, home_of, is_beside
from jaxload._place.shardings import Target, cut, stacked
from jaxload._place.transfer import device_dtype, fits_device, narrow, put
from jaxload._plan.layout import Layout
from jaxload._read.source import take_rows

_SMALL = 2**17  # bytes on a device up to which one more copy costs less than placing a batch on its own


class Trip(NamedTuple):
    """What all the leaves of a group have in common."""

    layout: Layout
    stack: int  # batches that one dispatch may serve
    lanes: int
    device: Any  # the default one


class Route(abc.ABC):
    spec: jax.ShapeDtypeStruct

    @abc.abstractmethod
    def send(self, leaf: Array, rows: Array) -> Any:
        """`leaf` is a flat block of rows, or a whole `jax.Array` of which `rows` are wanted."""

    @abc.abstractmethod
    def split(self, sent: Any) -> list[Array]:
        """One array for each batch."""


def route(leaf: Array, target: Target, trip: Trip, name: Callable[[], str]) -> Route:
    if not isinstance(leaf, jax.Array):
        return Upload(leaf, target, trip, name) if fits_device(leaf.dtype) else Stay(leaf, trip)
    device = next(iter(leaf.sharding.device_set))
    if leaf.sharding.num_devices == 1 and transfer.shares_host_memory(device) and not is_key(leaf):
        elsewhere = leaf.committed or device != trip.device
        own = home_of(leaf, len(trip.layout.shape)) or leaf.sharding
        return HostGather(leaf, target or (own if elsewhere else None), trip, name)
    return Gather(leaf, target, trip)


class Stay(Route):
    """A leaf that no device can hold."""

    def __init__(self, leaf: np.ndarray, trip: Trip) -> None:
        self.shape = trip.layout.slots.shape + leaf.shape[1:]
        self.spec = jax.ShapeDtypeStruct(self.shape, leaf.dtype)
        self.rows = trip.layout.slots.size

    def send(self, leaf: Array, rows: Array) -> Any:
        return leaf.reshape(len(leaf) // self.rows, *self.shape)

    def split(self, sent: Any) -> list[Array]:
        return list(sent)


class Upload(Route):
    """Small batches travel several to a stack, since each dispatch costs more than their bytes."""

    def __init__(self, leaf: Array, target: Target, trip: Trip, name: Callable[[], str]) -> None:
        layout, self.target, self.name = trip.layout, target, name
        self.layout, self.shape = layout, layout.slots.shape + leaf.shape[1:]
        self.dtype = leaf.dtype if is_key(leaf) else device_dtype(leaf.dtype)
        shape = layout.shape + leaf.shape[1:]
        try:
            on_device = shape if target is None else target.shard_shape(shape)
        except Exception as error:
            raise ValueError(f"{name()} has batches of shape {shape}, which {target} cannot split evenly.") from error
        self.spec = jax.ShapeDtypeStruct(shape, self.dtype, sharding=target)
        self.small = math.prod(on_device) * self.dtype.itemsize <= _SMALL
        self.stack = trip.stack if self.small else 1
        self.of_stack = stacked(target)
        # A copy to an accelerator starts early, to overlap the step. On a CPU that would only fight for the GIL.
        self.early = not transfer.shares_host_memory(trip.device if target is None else next(iter(target.device_set)))

    def send(self, leaf: Array, rows: Array) -> Any:
        if isinstance(leaf, np.ndarray):
            leaf = narrow(leaf, self.dtype, self.name)
        count, stack = len(rows), self.stack
        block = leaf.reshape(count, *self.shape)
        stacked_count = count - count % stack if stack > 1 else 0
        stacks = [block[start : start + stack] for start in range(0, stacked_count, stack)]
        pieces = stacks, [block[index] for index in range(stacked_count, count)]
        return self._put(*pieces) if self.early else pieces

    def _put(self, stacks: list[Array], singles: list[Array]) -> tuple[list[Array], list[Array]]:
        return (
            [put(stack, self.of_stack, self.layout, 1) for stack in stacks],
            [put(single, self.target, self.layout) for single in singles],
        )

    def arrived(self, sent: Any) -> tuple[list[Array], list[Array]]:
        """Stacks and single batches, ready to be arguments of a compiled function."""
        return sent if self.early or self.target is None else self._put(*sent)

    def split(self, sent: Any) -> list[Array]:
        stacks, singles = self.arrived(sent)
        batches = []
        for stack in stacks:
            batches += _unstacker(self.target)(stack)
        if self.target is None and not self.early:
            singles = list(map(_copy if self.small else jax.device_put, singles))
        return batches + singles


class HostGather(Upload):
    """A `jax.Array` on one CPU device lies in host memory, where NumPy gathers it faster than XLA does."""

    def send(self, leaf: Array, rows: Array) -> Any:
        return super().send(take_rows(np.asarray(leaf), np.asarray(rows)), rows)


class Gather(Route):
    """A `jax.Array`, gathered on its devices. Only row ids travel, unless the batch must lie elsewhere."""

    def __init__(self, array: jax.Array, target: Target, trip: Trip) -> None:
        self.array, layout = array, trip.layout
        rank, name = len(layout.shape), "An array of the data".__str__
        self.onward = None if is_beside(array, target) or target is None else Upload(array, target, trip, name)
        self.target = home_of(array, rank) if self.onward or target is None else target
        self.lanes = 1 if self.onward else trip.lanes
        self.ids = Upload(np.zeros(0, np.int64), None if self.onward else cut(self.target, rank), trip, name)
        self.ids.stack = trip.stack
        self.spec = Upload(array, target or self.target, trip, name).spec

    def send(self, leaf: Array, rows: Array) -> Any:
        return rows if self.onward else self.ids.send(rows, rows)

    def split(self, sent: Any) -> list[Array]:
        if self.onward:
            block = gatherer(None)(self.array, sent)
            return self.onward.split(self.onward.send(block, sent))
        stacks, singles = self.ids.arrived(sent)
        batches = []
        for stack in stacks:
            batches += gatherer(self.target, self.lanes, several=True)(self.array, stack)
        return batches + [gatherer(self.target, self.lanes)(self.array, single) for single in singles]


@jax.jit
def _copy(array: Array) -> jax.Array:
    """Several times faster than `jax.device_put` for a small array."""
    return array


@functools.lru_cache(maxsize=256)
def _unstacker(target: Target) -> Callable[[Array], list[jax.Array]]:
    return jax.jit(lambda stack: list(jnp.unstack(stack)), out_shardings=target)
