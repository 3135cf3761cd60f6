"""Gathering the rows of a `jax.Array` on its devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxload._arrays import Array
from jaxload._order.keys import is_key
from jaxload._place.shardings import Target, constrain, cut, only
from jaxload._plan.layout import splits


def take(array: Array, rows: Array, target: Target, lanes: int = 1, trusted: bool = True) -> jax.Array:
    """`array[rows]`, traced. Ids that are not `trusted` give NaN or an extreme integer when out of range."""
    shape = rows.shape + array.shape[1:]
    if any(isinstance(size, int) and not size for size in (*shape, array.shape[0])):
        return constrain(jnp.zeros_like(array, shape=shape), target)
    if isinstance(target, NamedSharding) and _is_local(array, rows, target, lanes):
        return _take_locally(array, rows, target)
    typed = _result_type(array, rows, target)
    mode = "promise_in_bounds" if trusted else "fill"
    return constrain(array.at[rows].get(mode=mode, wrap_negative_indices=False, out_sharding=typed), target)


def _result_type(array: Array, rows: Array, target: Target) -> NamedSharding | None:
    """On explicit axes, JAX must be told the sharding of a gather."""
    of_array, of_rows = jax.typeof(array).sharding, jax.typeof(rows).sharding
    if isinstance(target, NamedSharding) and target.mesh.explicit_axes:
        return only(AxisType.Explicit, target)
    if any(of_rows.spec):
        return of_rows
    if any(of_array.spec):
        return of_array.update(spec=PartitionSpec(*of_rows.spec, *of_array.spec[1:]))
    return None


def _is_local(array: Array, rows: Array, target: NamedSharding, lanes: int) -> bool:
    """Whether each device's slice of the batch comes from its own slice of the data."""
    devices = splits(target, 0)
    only_first = all(splits(target, axis) == 1 for axis in range(1, rows.ndim))
    return devices > 1 and only_first and lanes % devices == 0 and array.shape[0] % lanes == 0


def _take_locally(array: Array, rows: Array, target: NamedSharding) -> jax.Array:
    """XLA cannot know that the rows are local, and would exchange them."""
    of_array = target.update(spec=PartitionSpec(target.spec[0], *target.spec[rows.ndim :]))
    of_rows = cut(target, 1)
    gather = jax.shard_map(
        lambda mine, ids: mine.at[ids % mine.shape[0]].get(mode="promise_in_bounds"),
        mesh=target.mesh,
        in_specs=(of_array.spec, of_rows.spec),
        out_specs=target.spec,
    )
    return gather(constrain(array, of_array), constrain(rows, of_rows))


@functools.lru_cache(maxsize=256)
def gatherer(
    target: Target, lanes: int = 1, trusted: bool = True, several: bool = False, blanks: bool = False
) -> Callable[..., Any]:
    """`take`, compiled. With `several`, a stack of ids gives a list of batches. With `blanks`, -1 gives zeros."""

    def one(array: Array, rows: Array) -> Any:
        batch = take(array, jnp.maximum(rows, 0) if blanks else rows, target, lanes, trusted)
        if not blanks or is_key(array):
            return batch
        return jnp.where((rows >= 0).reshape(rows.shape + (1,) * (array.ndim - 1)), batch, jnp.zeros((), array.dtype))

    def gather(array: Array, rows: Array) -> Any:
        return [one(array, each) for each in rows] if several else one(array, rows)

    return jax.jit(gather, out_shardings=target)


def home_of(array: jax.Array, rank: int) -> Target:
    """Where a batch of `array` lies if nothing else is asked for: whole, on the array's own devices."""
    sharding = array.sharding
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=PartitionSpec(*[None] * rank, *sharding.spec[1:]))
    return None


def is_beside(array: jax.Array, target: Target) -> bool:
    """Whether one program can read `array` and write to `target`."""
    if isinstance(target, NamedSharding) and isinstance(array.sharding, NamedSharding):
        beside = target.mesh == array.sharding.mesh
    else:
        beside = target is not None and len(array.devices()) == 1 and array.devices() == target.device_set
    if not beside and not array.is_fully_addressable:
        raise ValueError(
            f"An array of the data is spread over processes by {array.sharding}, so its batches must lie on that "
            f"mesh, not on {target}. Pass a sharding on the array's mesh."
        )
    return beside
