"""`epoch_iter` and `step_iter`."""

from collections.abc import Mapping

import jax

from jaxload._api.options import Options, calling, required_epoch
from jaxload._checks import checked_int
from jaxload._engine.batches import Batches
from jaxload._order.run import Run
from jaxload._plan import choose
from jaxload._plan.layout import batch_schedule, batch_shape
from jaxload._source.data import as_reader
from jaxload._views.mixing import Mix, endless
from jaxload.typing import (
    BatchSize,
    BatchTransform,
    Data,
    HostTransform,
    LastBatch,
    Resume,
    Shard,
    Sharding,
    Shuffle,
    Transform,
)


def epoch_iter(
    key: jax.Array | None,
    data: Data,
    batch_size: BatchSize,
    *,
    epoch: int | None = None,
    shuffle: Shuffle = True,
    last_batch: LastBatch = "partial",
    sharding: Sharding | None = None,
    shard: Shard | None = None,
    transform: Transform | None = None,
    host_transform: HostTransform | None = None,
    batch_transform: BatchTransform | None = None,
    resume: Resume = 0,
    max_bad_rows: int = 0,
    prefetch: int | None = None,
    threads: int | None = None,
    workers: int = 0,
) -> Batches:
    """Iterate over one epoch of `data`, in the order that `key` and `epoch` fix.

    Examples:
        >>> images, labels = np.zeros((10, 28, 28), np.uint8), np.arange(10)
        >>> [x.shape for x, y in jaxload.epoch_iter(key, (images, labels), 4, epoch=0)]
        [(4, 28, 28), (4, 28, 28), (2, 28, 28)]

    Args:
        key: A JAX key, the same for every epoch and process. It may be None with `shuffle=False`.
        data: A pytree of arrays, ranges and sources with one length. A batch has its structure.
        batch_size: The rows in a global batch, or a batch shape.
        epoch: Which epoch. Required with a key.
        shuffle: True, False, `"indexed"`, `LocalShuffle`, `BlockShuffle`, `Weighted`, `Buckets`, or a function
            `f(epoch_key, n)` that returns row ids.
        last_batch: What to do with the rows left over: `"partial"`, `"drop"`, or `"pad"`, which makes every item
            `(batch, mask)`.
        sharding: A `NamedSharding`, a `Device`, or a pytree prefix of them.
        shard: `(index, count)`: yield only that slice of each global batch.
        transform: JAX code `transform(key, example)`, vmapped and compiled.
        host_transform: Python code `host_transform(rng, example)`, run before `transform`, on threads or workers.
        batch_transform: JAX code `batch_transform(key, item, step)` on the whole item, compiled, after `transform`.
        resume: Where the run goes on: the steps taken since epoch 0, or a `Cursor`. Pass it to every epoch.
        max_bad_rows: How many rows may fail to decode or transform. Above 0, every item is `(batch, mask)`, and such
            a row is zeros with a false mask.
        prefetch: The most batches to read ahead. By default, a bounded number of bytes.
        threads: How many threads read, and so the most calls of your code at once. With 0, `next` reads.
        workers: How many processes run your code, for work that holds the GIL. It needs the `workers` extra.
    """
    options = Options(
        sharding, shard, transform, host_transform, batch_transform, max_bad_rows, prefetch, threads, workers
    )
    with calling(key, lambda: len(batch_shape(batch_size)), options) as call:
        source, resident = call.apart(as_reader(data))
        shape, epoch = batch_shape(batch_size), checked_int("epoch", required_epoch(key, epoch))
        call.layout_of(shape)
        plan = choose.for_epoch(
            lambda key, order: Run(key, order, len(source), epoch),
            *(call.key, shuffle, shape, epoch, last_batch, call.uneven, resume),
        )
        return call.batches(source, resident, plan)


def step_iter(
    key: jax.Array | None,
    data: Data | Mix,
    batch_size: BatchSize | Mapping[int, BatchSize],
    *,
    num_steps: int | None = None,
    shuffle: Shuffle = True,
    sharding: Sharding | None = None,
    shard: Shard | None = None,
    transform: Transform | None = None,
    host_transform: HostTransform | None = None,
    batch_transform: BatchTransform | None = None,
    resume: Resume = 0,
    max_bad_rows: int = 0,
    prefetch: int | None = None,
    threads: int | None = None,
    workers: int = 0,
) -> Batches:
    """Iterate over epoch after epoch in full batches, for ever or until step `num_steps`.

    `data` may be a `mix`, and `batch_size` a schedule by step, such as `{0: 256, 1000: 512}`. The other arguments are
    `epoch_iter`'s.

    Examples:
        >>> [batch.tolist() for batch in jaxload.step_iter(None, range(5), {0: 2, 2: 3}, num_steps=3, shuffle=False)]
        [[0, 1], [2, 3], [4, 0, 1]]
    """
    options = Options(
        sharding, shard, transform, host_transform, batch_transform, max_bad_rows, prefetch, threads, workers
    )
    with calling(key, lambda: len(batch_schedule(batch_size)[0]), options) as call:
        (reader, make_run), shapes = endless(data), batch_schedule(batch_size)
        source, resident = call.apart(reader)
        for shape in shapes.values():
            call.layout_of(shape)
        steps = None if num_steps is None else checked_int("num_steps", num_steps)
        plan = choose.for_steps(make_run, call.key, shuffle, shapes, steps, resume)
        return call.batches(source, resident, plan)
