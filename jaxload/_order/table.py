"""The values of `jax.random.permutation`, computed faster on a CPU and for symbolic sizes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxload._arrays import Array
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
    both = first.take(second[0])
    return jnp.where(jnp.asarray(n) > _ONE_ROUND, both, first) if symbolic else both


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _bits(data: Array, impl: Any, n: Any, rounds: int) -> list[jax.Array]:
    key, bits = jax.random.wrap_key_data(data, impl=impl), []
    for _ in range(rounds):
        key, round_key = jax.random.split(key)
        bits.append(jax.random.bits(round_key, (n,), np.uint32))
    return bits


def _stable_argsort(bits: Array) -> np.ndarray:
    """NumPy's vectorised sort is not stable and gives no indices, so each value carries its index in its low half."""
    packed = np.asarray(bits).astype(np.uint64)
    packed <<= 32
    packed |= np.arange(len(packed), dtype=np.uint32)
    packed.sort()
    packed &= 2**32 - 1
    return packed.view(np.int64)
