"""Shuffling what has no length."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from jaxload._order.hashing import HASH_WORDS, hash_pair
from jaxload._order.keys import Key, Stream


def random_order(key: Key, count: int) -> np.ndarray:
    return np.argsort(_draws(key, Stream.ROWS, 0, count))  # no two draws are equal


def shuffled[T](key: Key, items: list[T]) -> list[T]:
    return [items[index] for index in random_order(key, len(items)).tolist()]


def through_buffer[T](key: Key, items: Iterable[T], size: int) -> Iterator[T]:
    """Each item takes the place of a random one in a full buffer, and that one comes out."""
    items = iter(items)
    buffer = list(itertools.islice(items, size))
    if len(buffer) == size:
        blocks = ((_draws(key, Stream.DRAWS, start, 4096) % size).tolist() for start in itertools.count(0, 4096))
        for item, place in zip(items, itertools.chain.from_iterable(blocks)):
            yield buffer[place]
            buffer[place] = item
    yield from shuffled(key, buffer)


def _draws(key: Key, stream: Stream, start: int, count: int) -> np.ndarray:
    high, low = hash_pair(key.words(stream, HASH_WORDS), np.arange(start, start + count))
    return high.astype(np.uint64) << 32 | low
