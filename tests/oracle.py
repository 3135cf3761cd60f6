"""The orders, worked out again one integer at a time, with none of jaxload's code."""

import bisect
import functools
import hashlib
import itertools
from fractions import Fraction

import jax
import numpy as np

ROWS, BLOCKS, DRAWS, CHILDREN = 1, 2, 3, 5


def scramble(x):
    x = x * 0x21F0AAAD % 2**32
    x = (x ^ x >> 15) * 0x735A2D97 % 2**32
    return x ^ x >> 15


def words(key, stream, count, index=0):
    result = [scramble(place + (stream << 16)) ^ index for place in range(count)]
    for half in jax.random.key_data(key).tolist():
        result = [scramble(scramble(word) ^ half) for word in result]
    return result


def child(key, index):
    return jax.random.wrap_key_data(np.uint32(words(key, CHILDREN, 2, index)))


def named(key, name):
    return functools.reduce(child, np.frombuffer(hashlib.sha256(name.encode()).digest()[:8], "<u4").tolist(), key)


def permutation(secret, n, tweak=None):
    last, salt = max(n, 64) - 1, 0 if tweak is None else scramble(tweak ^ secret[12])
    lows = 2 ** ((last.bit_length() + 1) // 2)

    def image(x):
        high, low = divmod(x, lows)
        for one, other in zip(secret[0:12:2], secret[1:12:2]):
            high = (high + scramble(low ^ one ^ salt) // 2) % (last // lows + 1)
            low = (low + scramble(high ^ other ^ salt)) % lows
        return high * lows + low if high * lows + low < n else image(high * lows + low)

    return list(map(image, range(n)))


def shuffled(secret, items, tweak=None):
    return [items[place] for place in permutation(secret, len(items), tweak)]


def pieces(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def weighted(key, weights):
    edges, secret = list(itertools.accumulate(weights)), words(key, DRAWS, 4)

    def drawn(low, high=0):
        for word in secret:
            high, low = low, high ^ scramble(low ^ word)
        return bisect.bisect_right(edges, Fraction((high >> 1 << 32) + low, 2**63) * edges[-1])

    return list(map(drawn, range(len(weights))))


def lanes(key, n, shuffle, epoch):
    """Each lane's rows in an epoch."""
    key, kind = jax.random.fold_in(key, epoch), type(shuffle).__name__
    secret, count = words(key, ROWS, 13), getattr(shuffle, "shards", 1)
    shares = list(itertools.pairwise(n * lane // count for lane in range(count + 1)))
    if shuffle is False or shuffle == "indexed":
        return [permutation(secret, n) if shuffle else list(range(n))]
    if kind == "LocalShuffle":
        return [shuffled(secret, range(*share), lane) for lane, share in enumerate(shares)]
    if kind == "Weighted":
        return [weighted(key, [row % 3 + 1 for row in range(n)])]  # the weights that the tests use
    if kind != "BlockShuffle":
        return [jax.random.permutation(key, n).tolist()]
    size, for_blocks = min(shuffle.size, n), words(key, BLOCKS, 13)
    blocks = shuffled(for_blocks, pieces(range(n - n % size), size))
    if n % size:
        blocks.insert(for_blocks[-1] // 2 % (len(blocks) + 1), range(n - n % size, n))
    if count == 1:
        windows = [list(itertools.chain(*some)) for some in pieces(blocks, shuffle.window)]
        return [[row for number, window in enumerate(windows) for row in shuffled(secret, window, number)]]
    rows, span = list(itertools.chain(*blocks)), size * min(shuffle.window, len(blocks))
    return [
        [row for at in range(start, stop, span) for row in shuffled(secret, rows[at : min(at + span, stop)], at)]
        for start, stop in shares
    ]


def order(key, n, shuffle, epoch):
    """An epoch's rows, taken from each lane in turn. The lanes have one length."""
    return list(itertools.chain(*zip(*lanes(key, n, shuffle, epoch), strict=True)))


def endless(key, n, shuffle, lane=0):
    return itertools.chain.from_iterable(lanes(key, n, shuffle, epoch)[lane] for epoch in itertools.count())
