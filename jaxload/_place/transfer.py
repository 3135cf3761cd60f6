"""From NumPy to devices, without losing a value."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxload._arrays import Array, extremes
from jaxload._buffers import cast
from jaxload._place.shardings import Target
from jaxload._plan.layout import Layout


def a_device(sharding: Any) -> Any:
    return next(iter(sharding.device_set))


def shares_host_memory(device: Any) -> bool:
    return device.platform == "cpu"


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
    if layout is None or _whole(layout):
        return jax.make_array_from_callback(block.shape, target, block.__getitem__)
    after = leading + len(layout.shape)

    def piece(index: Any) -> Array:
        local = []
        for span, size, held in zip(index[leading:after], layout.shape, layout.held):
            start, stop, _ = span.indices(size)
            local.append(slice(*held.searchsorted([start, stop])))
        return block[(*index[:leading], *local, *index[after:])]

    return jax.make_array_from_callback((*block.shape[:leading], *layout.shape, *block.shape[after:]), target, piece)


def _whole(layout: Layout | None) -> bool:
    return layout is None or layout.slots.shape == layout.shape
