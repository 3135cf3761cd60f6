"""Keyed hashes on 32-bit words, so that NumPy and JAX agree whether x64 is on or off.

Users' stored cursors depend on every constant here.
"""

from typing import Any

import jax
import numpy as np

from jaxload._arrays import Array, namespace

_WORD = 2**32 - 1
_ROUNDS = 12
_SMALLEST_DOMAIN = 64  # on fewer points, a Feistel network is measurably far from uniform
PERMUTE_WORDS = _ROUNDS + 1
HASH_WORDS = 4


def scramble(x: Array) -> Array:
    """A bijection on uint32 in which each input bit reaches every output bit."""
    x = x * np.uint32(0x21F0AAAD)
    x ^= x >> 15
    x *= np.uint32(0x735A2D97)
    x ^= x >> 15
    return x


def threefry(key: Any, high: Array, low: Array) -> tuple[Array, Array]:
    """JAX's own hash, for Python integers or uint32 arrays."""
    words = key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA
    a, b = high + words[0], low + words[1]
    arrays = not isinstance(b, int)
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            b = b if arrays else b & _WORD
            a += b
            spilled = b >> (32 - turn)
            b <<= turn
            b |= spilled
            b ^= a
        a += words[group % 3]
        b += (words[(group + 1) % 3] + group) & _WORD
    return (a, b) if arrays else (a & _WORD, b & _WORD)


def threefry_bits(key: Any, places: np.ndarray) -> np.ndarray:
    """`jax.random.bits(key, n)[places]`. If the key's words are columns, each row is for one key."""
    a, b = threefry(key, np.zeros_like(places), places)
    a ^= b
    return a


def hash_pair(words: Array, positions: Array) -> tuple[Array, Array]:
    """64 random bits for each position, as two uint32 arrays. No two positions get the same bits."""
    high, low = (positions >> 16 >> 16).astype(np.uint32), positions.astype(np.uint32)
    for index in range(HASH_WORDS):
        high, low = low, high ^ scramble(low ^ words[index])
    return high, low


def permute(words: Array, positions: Array, n: Array, tweak: Array = None) -> Array:
    """A keyed bijection of `range(n)`, at `positions`. One that is not below n may never return.

    `n` and each word may have a value for each position. Each value of `tweak` selects another bijection.
    """
    xp, all_alike = namespace(words, positions), tweak is None and words.ndim == 1 and isinstance(n, int)
    if all_alike and isinstance(positions.size, int) and positions.size > n:
        return permute(words, xp.arange(n, dtype=positions.dtype), n)[positions]
    n = (np if isinstance(n, int) else xp).asarray(n, dtype=positions.dtype)
    values = _feistel(words, positions, n, tweak)
    # The network's domain is a little larger than n. A value outside goes through again until it lands inside.
    if xp is not np:
        return jax.lax.while_loop(
            lambda x: (x >= n).any(), lambda x: xp.where(x >= n, _feistel(words, x, n, tweak), x), values
        )
    outside = values >= n
    if outside.any():
        n, tweak = (np.broadcast_to(x, values.shape)[outside] if np.ndim(x) else x for x in (n, tweak))
        values[outside] = permute(words[:, outside] if words.ndim > 1 else words, values[outside], n, tweak)
    return values


def _feistel(words: Array, x: Array, n: Array, tweak: Array) -> Array:
    """A bijection of `range(highs << low_bits)`, which exceeds n by about its square root at most."""
    last = namespace(n).maximum(n, _SMALLEST_DOMAIN) - 1
    low_bits = (_bit_length(last) + 1) // 2
    highs = ((last >> low_bits) + 1).astype(np.uint32)
    low_mask = ((1 << low_bits) - 1).astype(np.uint32)
    high, low = (x >> low_bits).astype(np.uint32), x.astype(np.uint32) & low_mask
    salt = np.uint32(0) if tweak is None else scramble(tweak.astype(np.uint32) ^ words[_ROUNDS])
    for index in range(0, _ROUNDS, 2):
        high += scramble(low ^ (words[index] ^ salt)) >> 1
        high -= high // highs * highs  # NumPy vectorises // but not %
        low += scramble(high ^ (words[index + 1] ^ salt))
        low &= low_mask
    return (high.astype(x.dtype) << low_bits) | low.astype(x.dtype)


def _bit_length(x: Array) -> Array:
    below_top = x * 0
    for step in (32, 16, 8, 4, 2, 1)[x.dtype.itemsize == 4 :]:
        below_top = below_top + (x >> (below_top + step) > 0).astype(x.dtype) * step
    return below_top + 1
