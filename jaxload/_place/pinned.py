"""Host memory that a GPU copies from directly. From any other, JAX first copies into such memory itself."""

import ctypes
import math
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxload import _buffers
from jaxload._arrays import Tree
from jaxload._place.shardings import as_sharding
from jaxload._place.transfer import default_device, fits_device

PINNING_PLATFORMS = {"gpu"}
_MOST = 2**30  # bytes, in use and idle

# A forked child keeps these untouched: it cannot use the GPU, not even to free a block.
_pool = _buffers.Pool(_MOST)
_sizes: dict[int, int] = {}  # of the blocks that exist, by id


def memory_for(spec: Tree, shardings: Sequence[Any]) -> _buffers.Empty:
    """Pinned memory, if every leaf of `spec` goes to GPUs. A fork does not inherit it, so users must never get any."""
    devices = [device for sharding in shardings for device in sharding.addressable_devices] or [default_device()]
    if spec is None or any(device.platform not in PINNING_PLATFORMS for device in devices):
        return _buffers.empty
    if any(leaf.ragged or not fits_device(leaf.dtype) for leaf in jax.tree.leaves(spec)):
        return _buffers.empty
    return lambda shape, dtype: _empty(shape, dtype, devices[0])


def _empty(shape: tuple[int, ...], dtype: np.dtype, device: Any) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    if size >= _buffers.RECYCLED:
        if (block := _pool.find(size)) is not None:
            return _pool.lend(block, shape, dtype)
        if sum(list(_sizes.values())) + size <= _MOST:
            return _pool.lend(_allocate(size, device), shape, dtype)
        _pool.clear()  # blocks of other sizes make room for next time
    return _buffers.empty(shape, dtype)


def _allocate(size: int, device: Any) -> np.ndarray:
    """JAX has no call that only allocates, so this writes over an array that nothing else knows of."""
    owner = jax.device_put(np.empty(size, np.uint8), as_sharding(device).with_memory_kind("pinned_host"))
    address = owner.block_until_ready().unsafe_buffer_pointer()
    memory: Any = (ctypes.c_uint8 * size).from_address(address)
    memory.owner, _sizes[id(memory)] = owner, size
    weakref.finalize(memory, _sizes.pop, id(memory)).atexit = False
    return np.frombuffer(memory, np.uint8)
