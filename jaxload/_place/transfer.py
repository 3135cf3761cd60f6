"""From NumPy to devices, without losing a value."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxload._arrays import Array, extremes
from jaxload._buffers import cast
from jaxload._checks import config
from jaxload._place.shardings import Target
from jaxload._plan.layout import Layout


def a_device(sharding: Any) -> Any:
    return next(iter(sharding.device_set))


def default_device() -> Any:
    chosen = config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


@functools.cache
def fits_device(dtype: np.dtype) -> bool:
    too_wide = dtype.itemsize > (16 if dtype.kind == "c" else 8)
    return dtype.kind == "b" or (dtype.kind not in "mMOUST" and jnp.issubdtype(dtype, jnp.number) and not too_wide)


def device_dtype(dtype: np.dtype) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))


@functools.cache
def _limits(dtype: np.dtype) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def narrow(array: np.ndarray, dtype: np.dtype, name: Callable[[], str]) -> np.ndarray:
    """`array` as `dtype`. JAX itself would wrap an integer, or make a float infinite, in silence."""
    if array.dtype == dtype:
        return array
    if dtype.kind in "iu":
        (least, most), (low, high) = _limits(dtype), extremes(array) if array.size else (0, 0)
        if least <= low and high <= most:
            return cast(array, dtype)
        lost = (array < least) | (array > most)
    else:
        try:
            with np.errstate(all="ignore", over="raise"):
                return cast(array, dtype)
        except FloatingPointError:
            with np.errstate(all="ignore"):
                lost = np.isinf(array.astype(dtype)) & ~np.isinf(array)
    raise ValueError(
        f"{name()} holds {array[lost][0]}, which does not fit {dtype}, and x64 is off. "
        'Call jax.config.update("jax_enable_x64", True), or rescale the leaf.'
    )


def put(block: Array, target: Target, layout: Layout | None = None, leading: int = 0) -> jax.Array:
    """Place this process's `block` of a batch, whose batch axes follow `leading` others. It never communicates.

    A CPU device may adopt the block's memory, so nobody may write to it again.
    """
    if target is None or (isinstance(block, jax.Array) and target.is_fully_addressable and _whole(layout)):
        return jax.device_put(block, target)
    shape = (
        block.shape
        if layout is None
        else (*block.shape[:leading], *layout.shape, *block.shape[leading + len(layout.shape) :])
    )
    return jax.make_array_from_callback(shape, target, lambda index: block[_in_block(index, layout, leading)])


def _whole(layout: Layout | None) -> bool:
    return layout is None or layout.slots.shape == layout.shape


def _in_block(index: Any, layout: Layout | None, leading: int) -> Any:
    """Where a device's part of the global batch lies in this process's block."""
    if layout is None or _whole(layout):
        return index
    after = leading + len(layout.shape)
    spans = zip(index[leading:after], layout.shape, layout.held)
    local = [slice(*held.searchsorted(span.indices(size)[:2]).tolist()) for span, size, held in spans]
    return (*index[:leading], *local, *index[after:])


@functools.lru_cache(maxsize=1024)
def uploader(
    shape: Any, dtype: np.dtype, target: Target, layout: Layout, device: Any, leading: int = 0
) -> Callable[[np.ndarray], Any]:
    """`put`, for many blocks of one kind. `device` is the default one.

    JAX's public functions take 10 to 100 µs to work out what is the same each time. So only the first block goes
    through them, and the rest straight to the jaxlib function that they end in, if it still gives the same result.
    """
    chosen: list[Callable[[np.ndarray], Any]] = []

    def upload(block: np.ndarray) -> jax.Array:
        if chosen:
            return chosen[0](block)
        array = put(block, target, layout, leading)
        try:
            direct = _direct(array, layout, leading)
            same = (jax.typeof(again := direct(block)), again.sharding, again.committed)
            works = same == (jax.typeof(array), array.sharding, array.committed)
        except (ImportError, AttributeError, TypeError):
            works = False
        chosen.append(direct if works else functools.partial(put, target=target, layout=layout, leading=leading))
        return array

    return upload


def _direct(like: jax.Array, layout: Layout, leading: int) -> Callable[[np.ndarray], Any]:
    send = importlib.import_module("jaxlib.xla_client").batched_device_put
    kind, sharding, committed = jax.typeof(like), like.sharding, like.committed
    devices = [shard.device for shard in like.addressable_shards]
    parts = [_in_block(shard.index, layout, leading) for shard in like.addressable_shards]
    if sharding.num_devices == 1:
        return lambda block: send(kind, sharding, [block], devices, committed, enable_x64=True)
    return lambda block: send(kind, sharding, [block[part] for part in parts], devices, committed, enable_x64=True)
