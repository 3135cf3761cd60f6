"""How one leaf of a group of batches reaches its devices.

`send` runs on a reader thread, and only copies. `arrive` runs on the consumer's, and may communicate.
"""

import abc
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxload._arrays import NO_ROWS, Array, shares_host_memory
from jaxload._order.keys import is_key
from jaxload._place.gather import gatherer, home_of, is_beside
from jaxload._place.shardings import Target, cut, stacked
from jaxload._place.transfer import a_device, device_dtype, fits_device, narrow, put, uploader
from jaxload._plan.layout import Layout, Shape
from jaxload._take import take_rows

STACK = 8  # the most batches for one compiled gather; XLA would hand a program with more outputs to other threads
_LARGE_BYTES = 2**20


class Context(NamedTuple):
    """What all the leaves of a batch have in common.

    Attributes:
        lanes: The order's fixed lanes, if each fills a slice of what this process yields.
        blanks: Whether a row id may be -1, for a row of zeros.
        device: The default one.
        stack: How many batches one compiled gather makes.
        unhurried: Whether a reader can upload so many batches before the consumer's step is over.
    """

    layout: Layout
    lanes: int
    blanks: bool
    device: Any
    stack: int
    unhurried: Callable[[int], bool]


class Route(abc.ABC):
    """The way of one leaf, whose batches have `shape` and `dtype`, to `target`.

    Attributes:
        in_turn: Whether a batch must arrive only when the consumer asks for it.
    """

    in_turn = False

    def __init__(self, shape: Shape, dtype: Any, target: Target, context: Context) -> None:
        self.shape, self.dtype, self.target, self.context = shape, dtype, target, context
        self.held = context.layout.slots.shape + shape[len(context.layout.shape) :]  # this process's part

    @property
    def spec(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=self.target)

    @abc.abstractmethod
    def send(self, rows: Array, batches: int) -> Any:
        """Start some batches on their way. They come as one flat block of rows, or of row ids for a `jax.Array`."""

    @abc.abstractmethod
    def arrive(self, sent: Any) -> Iterable[Array]:
        """One array for each batch."""


def is_on_host(array: jax.Array) -> bool:
    """An array on one CPU device lies in host memory, where NumPy gathers it faster than XLA does."""
    return array.sharding.num_devices == 1 and shares_host_memory(a_device(array.sharding)) and not is_key(array)


def route(leaf: Array, target: Target, context: Context, name: Callable[[], str]) -> Route:
    """`leaf` is some rows on the host, or a whole `jax.Array`."""
    if isinstance(leaf, np.ndarray):
        return Upload(leaf, target, context, name) if fits_device(leaf.dtype) else Stay(leaf, context)
    if is_on_host(leaf):
        own = home_of(leaf, len(context.layout.shape)) or leaf.sharding
        return HostGather(leaf, target or (own if leaf.committed else None), context, name)
    return Gather(leaf, target, context, name)


def _each(block: Array) -> list[Array]:
    # Iterating over a NumPy array ends in an exception, which takes longer than a few batches.
    return [block[index] for index in range(len(block))]


class Stay(Route):
    """A leaf that no device can hold."""

    def __init__(self, leaf: np.ndarray, context: Context) -> None:
        super().__init__(context.layout.slots.shape + leaf.shape[1:], leaf.dtype, None, context)

    def send(self, rows: Array, batches: int) -> Any:
        return rows.reshape(batches, *self.held)

    def arrive(self, sent: Any) -> Iterable[Array]:
        return _each(sent)


class Upload(Route):
    """A leaf that is read on the host."""

    def __init__(self, leaf: Array, target: Target, context: Context, name: Callable[[], str]) -> None:
        dtype = device_dtype(leaf.dtype) if isinstance(leaf, np.ndarray) else leaf.dtype
        super().__init__(context.layout.shape + leaf.shape[1:], dtype, target, context)
        try:
            target is None or target.shard_shape(self.shape)
        except Exception as error:
            raise ValueError(
                f"{name()} has batches of shape {self.shape}, which {target} cannot split evenly."
            ) from error
        self._name, self._upload = name, uploader(self.shape, dtype, target, context.layout, context.device)
        # Copies start early, to overlap the step. For a CPU's many small batches that would only contest the GIL.
        on_host = shares_host_memory(context.device if target is None else a_device(target))
        self.early = not on_host or math.prod(self.held) * dtype.itemsize > _LARGE_BYTES

    def send(self, rows: Array, batches: int) -> Any:
        block = narrow(rows, self.dtype, self._name).reshape(batches, *self.held)
        early = self.early or self.context.unhurried(batches)
        return list(map(self._upload, _each(block))) if early else block

    def arrive(self, sent: Any) -> Iterable[Array]:
        return sent if type(sent) is list else map(self._upload, _each(sent))


class HostGather(Upload):
    """A `jax.Array` that NumPy gathers."""

    def __init__(self, array: jax.Array, target: Target, context: Context, name: Callable[[], str]) -> None:
        super().__init__(array, target, context, name)
        self._array = array

    def send(self, rows: Array, batches: int) -> Any:
        block = take_rows(np.asarray(self._array), rows := np.asarray(rows).ravel())
        if self.context.blanks:
            block[rows < 0] = 0
        return super().send(block, batches)


class Gather(Route):
    """A `jax.Array`, gathered on its devices. Only row ids travel, unless the batch must lie elsewhere."""

    def __init__(self, array: jax.Array, target: Target, context: Context, name: Callable[[], str]) -> None:
        self._array, rank = array, len(context.layout.shape)
        self._moving = not is_beside(array, target) and target is not None
        target = Upload(array, target or home_of(array, rank), context, name).target
        super().__init__(context.layout.shape + array.shape[1:], array.dtype, target, context)
        self._ids = Upload(NO_ROWS, cut(target, rank), context, name)
        # Processes must run the same programs in the same order, though each groups its batches in its own way.
        self.in_turn = jax.process_count() > 1
        self._stack = 2**62 if self.in_turn or context.stack == 1 else context.stack
        # With more CPU devices than cores, XLA deadlocks once a few dozen programs that communicate are queued.
        self._waits = shares_host_memory(a_device(array.sharding)) and not (array.is_fully_replicated or self.in_turn)
        shape, ids = (self._stack, *self._ids.shape), self._ids
        self._upload_stack = uploader(shape, ids.dtype, stacked(ids.target), context.layout, context.device, 1)

    def send(self, rows: Array, batches: int) -> Any:
        rows = narrow(rows, self._ids.dtype, self._ids._name).reshape(batches, *self._ids.held)
        whole = batches - batches % self._stack
        pieces = [rows[at : at + self._stack] for at in range(0, whole, self._stack)], _each(rows[whole:])
        return self._placed(*pieces) if self._ids.early else pieces

    def _placed(self, stacks: list[Array], singles: list[Array]) -> tuple[list[Array], list[Array]]:
        if self._moving:
            return stacks, singles
        return list(map(self._upload_stack, stacks)), list(map(self._ids._upload, singles))

    def arrive(self, sent: Any) -> Iterable[Array]:
        stacks, singles = sent if self._ids.early else self._placed(*sent)
        (target, lanes), blanks = (None, 1) if self._moving else (self.target, self.context.lanes), self.context.blanks
        several, one = (gatherer(target, lanes, True, stack, blanks) for stack in (True, False))
        in_stacks = itertools.chain.from_iterable(self._call(several, ids) for ids in stacks)
        batches = itertools.chain(in_stacks, (self._call(one, ids) for ids in singles))
        return (put(batch, self.target, self.context.layout) for batch in batches) if self._moving else batches

    def _call(self, gather: Callable[..., Any], ids: Array) -> Any:
        result = gather(self._array, ids)
        return jax.block_until_ready(result) if self._waits else result
