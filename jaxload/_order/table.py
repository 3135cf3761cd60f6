"""The values of `jax.random.permutation`, computed faster on a CPU and for symbolic sizes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxload._arrays import Array
from jaxload._buffers import empty
from jaxload._checks import config
from jaxload._order.hashing import threefry
from jaxload._order.keys import THREEFRY, Key
from jaxload._threads import parallel

MOST_ROWS = 2**20
_BLOCK_ROWS, _BLOCK_EPOCHS = 2**14, 64
_ONE_ROUND = 1625  # JAX sorts by fresh random bits until it has used 3 * log2(n) of them


def table(key: Key, n: Any) -> Array:
    """`jax.random.permutation(key, n)` for n up to `MOST_ROWS`."""
    bits = _bits(key.data, key.impl, n)
    if key.on_host and not isinstance(bits[0], jax.core.Tracer):
        return _sorted_by(bits)
    first, *second = (jnp.argsort(round_, stable=True) for round_ in bits)
    if not second:
        return first
    return first[second[0]] if isinstance(n, int) else jnp.where(jnp.asarray(n) > _ONE_ROUND, first[second[0]], first)


def epochs_at_once(key: Key, n: int) -> int:
    """A short table takes less time than its dispatch. Only Threefry gives the same bits when vmapped."""
    count = _BLOCK_ROWS >> n.bit_length()  # a power of two, so no block straddles epoch 2**32
    return min(max(1, count), _BLOCK_EPOCHS) if key.impl == THREEFRY else 1


def epoch_tables(key: Key, block: int, n: int) -> np.ndarray:
    """On the host, the tables of the `block`-th `epochs_at_once` epochs, end to end."""
    count = epochs_at_once(key, n)
    compute = _remembered if count > 1 else _epoch_tables
    return compute(key.data.tobytes(), key.impl, config.jax_threefry_partitionable, block * count, count, n)


def _epoch_tables(data: bytes, impl: Any, _partitionable: bool, first: int, count: int, n: int) -> np.ndarray:
    """The arguments are all that decides the result, JAX's setting included, so that it can be remembered."""
    epoch = np.array(divmod(first, 2**32), np.uint32)
    # On an accelerator, this would queue behind the training steps. Other keys' bits depend on the device.
    with jax.default_device(_cpu() if impl == THREEFRY else config.jax_default_device):
        tables = _sorted_by(_epoch_bits(np.frombuffer(data, np.uint32), epoch, impl, count, n))
    return tables if count == 1 else (tables - np.arange(0, count * n, n)[:, None]).ravel()


_remembered = functools.lru_cache(maxsize=8)(_epoch_tables)  # for the next calls of a loop over epochs


def _cpu() -> str | None:
    return "cpu" if "cpu" in (config.jax_platforms or "cpu") else None


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _epoch_bits(data: Array, first: Array, impl: Any, count: int, n: int) -> list[jax.Array]:
    def bits(later: Array) -> list[jax.Array]:
        return _bits(Key(data, impl).at_epoch(first[1] + later, first[0]).data, impl, n)

    return bits(0) if count == 1 else jax.vmap(bits)(jnp.arange(count, dtype=np.uint32))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _bits(data: Array, impl: Any, n: Any) -> list[jax.Array]:
    key, bits = jax.random.wrap_key_data(data, impl=impl), []
    for _ in range(1 if isinstance(n, int) and n <= _ONE_ROUND else 2):
        key, round_key = jax.random.split(key)
        if impl == THREEFRY and config.jax_threefry_partitionable:
            bits.append(jnp.bitwise_xor(*threefry(jax.random.key_data(round_key), 0, jnp.arange(n, dtype=np.uint32))))
        else:
            bits.append(jax.random.bits(round_key, (n,), "uint32"))
    return bits


def _sorted_by(bits: list[jax.Array]) -> np.ndarray:
    """Flat indices, sorted along the last axis by each round's bits in turn."""
    first, *second = parallel(_stable_argsort, bits, threads=2 if bits[0].size > 2**17 else 1)
    return first.take(second[0], out=empty(first.shape, first.dtype), mode="clip") if second else first


def _stable_argsort(bits: Array) -> np.ndarray:
    """NumPy's vectorised sort is not stable and gives no indices, so each value carries its index in its low half."""
    packed = empty(bits.shape, np.dtype(np.uint64))
    np.left_shift(np.asarray(bits), 32, out=packed, dtype=np.uint64)
    flat = packed.reshape(-1)
    for start in range(0, len(flat), 2**15):
        flat[start : start + 2**15] |= np.arange(start, min(start + 2**15, len(flat)), dtype=np.uint64)
    packed.sort()
    packed &= 2**32 - 1
    return packed.view(np.int64)
