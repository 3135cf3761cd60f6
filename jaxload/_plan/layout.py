"""Which slots of a global batch this process fills."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from jaxload._checks import checked_int

Shape = tuple[int, ...]
Shard = tuple[int, int]


def batch_shape(batch_size: Any) -> Shape:
    sizes = batch_size if isinstance(batch_size, tuple | list) and batch_size else (batch_size,)
    return tuple(checked_int("batch_size", size, 1) for size in sizes)


def batch_schedule(batch_size: Any) -> dict[int, Shape]:
    """The batch's shape from each step on, in order."""
    if not isinstance(batch_size, Mapping):
        return {0: batch_shape(batch_size)}
    shapes = {
        checked_int("A batch schedule's key, the step,", step): batch_shape(size) for step, size in batch_size.items()
    }
    if 0 not in shapes or len(set(map(len, shapes.values()))) > 1:
        raise ValueError(f"A batch schedule must begin at step 0 and keep one number of axes, unlike {batch_size}.")
    return dict(sorted(shapes.items()))


def parse_shard(shard: Any) -> Shard:
    if shard is None:
        return 0, 1
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(f"shard must be a pair (index, count), not {shard!r}.")
    index, count = checked_int("A shard's index", shard[0]), checked_int("A shard's count", shard[1], 1)
    if index >= count:
        raise ValueError(f"A shard's index must be below its count, but shard={(index, count)}.")
    return index, count


def splits(sharding: Sharding, axis: int) -> int:
    """Into how many pieces `sharding` cuts an axis."""
    if not isinstance(sharding, NamedSharding) or axis >= len(sharding.spec):
        return 1
    return math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec[axis]))


def uneven(shape: Shape, shard: Shard, shardings: tuple[Sharding, ...]) -> str | None:
    """Who cannot share a batch of this shape evenly, if anyone."""
    if shape[0] % shard[1]:
        return f"{shard[1]} shards"
    for sharding in shardings:
        for axis, size in enumerate(shape):
            if size % (pieces := splits(sharding, axis) * (1 if axis else shard[1])):
                return f"{pieces} devices"
    return None


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """This process's share of a batch."""

    size: int  # rows in the global batch
    shape: Shape  # the batch axes of what this process yields
    held: tuple[np.ndarray, ...]  # along each of those axes, the indices that its devices hold
    slots: np.ndarray  # for that block, the places in the flat global batch


ONE_ROW = Layout(1, (), (), np.zeros((), np.intp))


@functools.lru_cache(maxsize=64)
def layout(shape: Shape, shard: Shard, shardings: tuple[Any, ...], process: int | None = None) -> Layout:
    """The share of `process`, or of this one. `shardings` are cut to the batch axes."""
    if sharers := uneven(shape, shard, shardings):
        size = shape[0] if len(shape) == 1 else shape
        raise ValueError(f"{sharers} cannot share a batch of {size} evenly. Pass a batch_size that they divide.")
    own = (shape[0] // shard[1], *shape[1:])
    held = tuple(np.arange(size) for size in own)
    if shardings and not all(sharding.is_fully_addressable for sharding in shardings):
        process = jax.process_index() if process is None else process
        blocks = [
            block
            for sharding in shardings
            for device, block in sharding.devices_indices_map(own).items()
            if device.process_index == process
        ]
        held = tuple(np.unique(np.concatenate([full[b[axis]] for b in blocks])) for axis, full in enumerate(held))
    slots = np.ravel_multi_index(np.ix_(held[0] + shard[0] * own[0], *held[1:]), shape)
    return Layout(math.prod(shape), own, held, slots)
