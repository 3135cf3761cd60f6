"""The values of `jax.random.permutation`: in NumPy with no compilation, and in JAX for symbolic sizes too."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxload._arrays import Array
from jaxload._buffers import empty
from jaxload._checks import config, tracing
from jaxload._order.hashing import threefry, threefry_bits
from jaxload._order.keys import THREEFRY, Key, on_cpu
from jaxload._threads import parallel

MOST_ROWS = 2**20
_BLOCK_ROWS, _BLOCK_EPOCHS = 2**14, 64
_ONE_ROUND = 1625  # JAX sorts by fresh random bits until it has used 3 * log2(n) of them
_PIECE = 2**16


def table(key: Key, n: Any) -> Array:
    """`jax.random.permutation(key, n)` for n up to `MOST_ROWS`."""
    if key.on_host and isinstance(n, int) and (_in_numpy(key) or not tracing()):
        return _tables(key, n)
    first, *second = (jnp.argsort(round_, stable=True) for round_ in _bits(key.data, key.impl, n))
    if not second:
        return first
    return first[second[0]] if isinstance(n, int) else jnp.where(jnp.asarray(n) > _ONE_ROUND, first[second[0]], first)


def epochs_at_once(key: Key, n: int) -> int:
    """A short table takes less time than the calls that make it."""
    return min(max(1, _BLOCK_ROWS >> n.bit_length()), _BLOCK_EPOCHS) if _in_numpy(key) else 1


def epoch_tables(key: Key, block: int, n: int) -> np.ndarray:
    """On the host, the tables of the `block`-th `epochs_at_once` epochs, end to end."""
    if (count := epochs_at_once(key, n)) == 1:
        return _tables(key.at_epoch(block), n)
    return _short_tables(key.data.tobytes(), block * count, count, n)


@functools.lru_cache(maxsize=8)  # for the next calls of a loop over epochs
def _short_tables(data: bytes, first: int, count: int, n: int) -> np.ndarray:
    key = Key(np.frombuffer(data, np.uint32), THREEFRY)
    tables = _tables(key.at_epochs(np.arange(first, first + count)), n)
    return (tables.reshape(count, n) - np.arange(count)[:, None] * n).ravel()


def _in_numpy(key: Key) -> bool:
    return key.impl == THREEFRY and config.jax_threefry_partitionable


def _tables(key: Key, n: int) -> np.ndarray:
    """A table for each key that `key` holds, end to end, as indices into the whole."""
    count = math.prod(key.data.shape[1:])
    if _in_numpy(key):
        words = key.data.tolist() if key.which is None else key.data[:, :, None]
        rounds: list[Any] = [threefry(words, 0, 1)]  # the second half of `jax.random.split`
        rounds += [threefry(threefry(words, 0, 0), 0, 1)] if n > _ONE_ROUND else []
    else:
        with on_cpu():
            rounds = list(map(np.asarray, _bits(key.data, key.impl, n)))
    first, *second = parallel(functools.partial(_argsort, count, n), rounds, 2 * (n > 2**16))
    return first.take(second[0], out=empty(first.shape, first.dtype), mode="clip") if second else first


def _argsort(count: int, n: int, round_: Any) -> np.ndarray:
    """Sort `count` rows of n random values, given as an array, or by a threefry key's words.

    NumPy's vectorised sort is not stable and gives no indices, so each value carries its index in its low half.
    """
    packed = empty((count, n), np.dtype("<u8"))
    halves = packed.view("<u4").reshape(count, n, 2)
    for start in range(0, n, _PIECE):
        places = np.arange(start, min(start + _PIECE, n), dtype=np.uint32)
        piece = halves[:, start : start + _PIECE]
        piece[..., 0] = places + np.arange(count, dtype=np.uint32)[:, None] * np.uint32(n) if count > 1 else places
        piece[..., 1] = round_[places] if isinstance(round_, np.ndarray) else threefry_bits(round_, places)
    packed.sort()
    packed &= 2**32 - 1
    return packed.view(np.int64).ravel()


@functools.partial(jax.jit, static_argnums=(1, 2))
def _bits(data: Array, impl: Any, n: Any) -> list[jax.Array]:
    key, bits = jax.random.wrap_key_data(data, impl=impl), []
    for _ in range(1 if isinstance(n, int) and n <= _ONE_ROUND else 2):
        key, round_key = jax.random.split(key)
        bits.append(jax.random.bits(round_key, (n,), "uint32"))
    return bits
