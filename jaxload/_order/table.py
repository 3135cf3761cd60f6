"""The values of `jax.random.permutation`, computed faster on a CPU and for symbolic sizes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxload._arrays import Array
from jaxload._buffers import empty
from jaxload._checks import config
from jaxload._order.keys import Key
from jaxload._threads import parallel

MOST_ROWS = 2**20
_ONE_ROUND = 1625  # JAX sorts by fresh random bits until it has used 3 * log2(n) of them


def table(key: Key, n: Any) -> Array:
    """`jax.random.permutation(key, n)` for n up to `MOST_ROWS`."""
    symbolic = not isinstance(n, int)
    bits = _bits(key.data, key.impl, n, 2 if symbolic or n > _ONE_ROUND else 1)
    first: Array
    second: list[Array]
    if key.on_host and not isinstance(bits[0], jax.core.Tracer):
        first, *second = parallel(_stable_argsort, bits, threads=2 if n > 2**17 else 1)
    else:
        first, *second = (jnp.argsort(round_, stable=True) for round_ in bits)
    if not second:
        return first
    if isinstance(first, np.ndarray):
        return first.take(second[0], out=empty(first.shape, first.dtype), mode="clip")
    return jnp.where(jnp.asarray(n) > _ONE_ROUND, first[second[0]], first) if symbolic else first[second[0]]


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _bits(data: Array, impl: Any, n: Any, rounds: int) -> list[jax.Array]:
    key, bits = jax.random.wrap_key_data(data, impl=impl), []
    for _ in range(rounds):
        key, round_key = jax.random.split(key)
        usual = impl == "threefry2x32" and config.jax_threefry_partitionable
        bits.append(
            _threefry(jax.random.key_data(round_key), n) if usual else jax.random.bits(round_key, (n,), "uint32")
        )
    return bits


def _threefry(key: Array, n: Any) -> jax.Array:
    """`jax.random.bits` in one pass. On a CPU, JAX's own Threefry is a loop that makes five passes over memory."""
    words = key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA
    a, b = words[0], jnp.arange(n, dtype=np.uint32) + words[1]
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a += b
            b = (b << turn | b >> (32 - turn)) ^ a
        a, b = a + words[group % 3], b + words[(group + 1) % 3] + group
    return a ^ b


def _stable_argsort(bits: Array) -> np.ndarray:
    """NumPy's vectorised sort is not stable and gives no indices, so each value carries its index in its low half."""
    packed = empty(bits.shape, np.dtype(np.uint64))
    np.left_shift(np.asarray(bits), 32, out=packed, dtype=np.uint64)
    for start in range(0, len(packed), 2**15):
        packed[start : start + 2**15] |= np.arange(start, min(start + 2**15, len(packed)), dtype=np.uint64)
    packed.sort()
    packed &= 2**32 - 1
    return packed.view(np.int64)
