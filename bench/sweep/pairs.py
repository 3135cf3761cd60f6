"""A case is a name, and two functions of the epoch: jaxload's and the alternative."""

import itertools
import random

import numpy as np

import jaxload
from bench.harness import KEY, loop, train


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def versus(data, size, ours=None, consume=train, **options):
    source = data if ours is None else ours
    return (
        lambda epoch: consume(jaxload.epoch_iter(KEY, source, size, epoch=epoch, **options)),
        lambda epoch: consume(loop(data, size, epoch)),
    )


def by_hand(data, size, then, consume=train):
    return lambda epoch: consume(map(then, loop(data, size, epoch)))


def by_ids(n, size, read, consume=train):
    return by_hand((np.arange(n),), size, lambda batch: read(batch[0]), consume)


def through_buffer(items, size):
    items = iter(items)
    buffer = list(itertools.islice(items, size))
    for item in items:
        place = random.randrange(size)
        yield buffer[place]
        buffer[place] = item
    random.shuffle(buffer)
    yield from buffer
