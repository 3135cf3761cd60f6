"""Data with no length and no random access."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

from jaxload._api.options import Call, Options, calling, required_epoch
from jaxload._checks import checked_function, checked_int
from jaxload._engine.batches import Batches
from jaxload._formats.stream import ReadFile, StreamFiles, StreamRows, identities
from jaxload._order.buffer import through_buffer
from jaxload._order.keys import Key
from jaxload._plan import layout as layouts
from jaxload._plan.interleave import ShardRows
from jaxload._plan.streams import Stream, StreamPlan
from jaxload._source.source import Source
from jaxload._storage.listing import Storage
from jaxload.typing import (
    BatchSize,
    BatchTransform,
    HostTransform,
    LastBatch,
    Paths,
    Resume,
    Shard,
    Sharding,
    Transform,
)


def split_shard[Items: Sequence[Any]](items: Items, index: int, count: int) -> Items:
    """Share `index` of `count` contiguous, near-equal shares of `items`.

    Examples:
        >>> jaxload.split_shard(["a", "b", "c", "d", "e"], 1, 2)
        ['c', 'd', 'e']
    """
    if isinstance(items, str | os.PathLike):
        raise TypeError(f"split_shard takes a list, not the path {items!r}. Pass sorted(glob.glob(pattern)).")
    if isinstance(items, tuple) and any(getattr(item, "ndim", 0) for item in items):
        raise TypeError("split_shard would share out this tuple's arrays. Pass a list for that, or each for its rows.")
    (index, count), n = layouts.parse_shard((index, count)), len(items)
    if n < count:
        raise ValueError(f"{n} items cannot fill {count} shards. Use fewer shards, or split the items further.")
    return items[n * index // count : n * (index + 1) // count]  # type: ignore[return-value]


def buffer_shuffle[T](key: jax.Array, iterable: Iterable[T], size: int, *, epoch: int) -> Iterator[T]:
    """Shuffle `iterable` through a buffer of `size` items. A buffer that holds them all gives a uniform shuffle.

    Examples:
        >>> sorted(jaxload.buffer_shuffle(key, iter("abcde"), 3, epoch=0))
        ['a', 'b', 'c', 'd', 'e']
    """
    return through_buffer(
        Key.of(key).at_epoch(checked_int("epoch", epoch)), iter(iterable), checked_int("size", size, 1)
    )


def stream_iter(
    key: jax.Array | None,
    files: Paths,
    batch_size: BatchSize,
    *,
    epoch: int | None = None,
    read: ReadFile | None = None,
    buffer_size: int = 10_000,
    num_steps: int | None = None,
    shuffle: bool = True,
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
    storage_options: dict[str, Any] | None = None,
) -> Batches:
    """Iterate over files that can only be read from start to end, shuffled through a buffer.

    `read(path)` yields a file's rows; the default yields lines of text. Without `num_steps`, an epoch reads the files
    once. With it, an epoch is that many steps, and goes on where the one before stopped. The other arguments are
    `epoch_iter`'s.

    Examples:
        >>> _ = pathlib.Path("words.txt").write_text("a\\nb\\nc\\n")
        >>> sorted(np.concatenate(list(jaxload.stream_iter(key, "words.txt", 2, epoch=0))))
        ['a', 'b', 'c']
    """
    options = Options(
        sharding, shard, transform, host_transform, batch_transform, max_bad_rows, prefetch, threads, workers
    )
    with calling(key, lambda: len(layouts.batch_shape(batch_size)), options) as call:
        shape, epoch = layouts.batch_shape(batch_size), checked_int("epoch", required_epoch(key, epoch))
        steps = None if num_steps is None else checked_int("num_steps", num_steps)
        if not isinstance(shuffle, bool):
            raise ValueError(
                f"A stream takes shuffle=True or False, not {shuffle!r}. For other orders, use epoch_iter."
            )
        if isinstance(files, Source):
            raise TypeError("stream_iter takes files, not a source. Pass the source to epoch_iter or step_iter.")
        if shuffle and key is None:
            raise TypeError("Shuffling needs a key. Pass jax.random.key(seed), or shuffle=False.")
        size, share = checked_int("buffer_size", buffer_size, 1) if shuffle else 0, _share(call, shape)
        if steps is None and (share[1] > 1 or call.targets.spanning):
            raise ValueError("Shards of a stream end at different times. Pass num_steps, so that none waits for ever.")
        storage, reading = Storage(storage_options), StreamFiles(checked_function("read", read), call.tolerant)
        found = storage.data_files(storage.list(files, one_kind=True))
        filled = [file for file in found if read or file.unpacked().size]
        stream = Stream(
            lambda key: ShardRows(filled, reading.each, key if shuffle else None, size, share, cheap=read is None),
            share[1],
            [(names, (size, share[1])) for names in identities(found)],
            (*((file.path, file.version or object()) for file in found), id(read), call.tolerant, size, share),
        )
        plan = StreamPlan(call.key, stream, shape, epoch, steps, last_batch, call.uneven, resume, bool(batch_transform))
        return call.batches(StreamRows(filled, reading), None, plan)


def _share(call: Call, shape: tuple[int, ...]) -> tuple[int, int]:
    """This process's shard of the stream. Processes whose devices hold the same slots read the same rows."""
    call.layout_of(shape)
    if call.targets.spanning is None:
        return call.shard
    processes = {device.process_index for device in call.targets.spanning.device_set}
    held = {process: tuple(call.layout_of(shape, process=process).slots.flat) for process in processes}
    distinct = sorted(set(held.values()))
    if any(len(slots) * len(distinct) != math.prod(shape) for slots in distinct):
        raise ValueError("A stream needs processes to hold equal, disjoint parts of a batch. Rearrange the mesh.")
    return distinct.index(held[jax.process_index()]), len(distinct)
