"""Data with no length and no random access."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxload._api.batches import Batches
from jaxload._api.feed import Feed, Options, required_epoch, spanning
from jaxload._arrays import Tree
from jaxload._checks import checked_function, whole
from jaxload._order.buffer import shuffled, through_buffer
from jaxload._order.keys import Key
from jaxload._place.agreement import Facts, agreement
from jaxload._place.settings import Settings
from jaxload._plan import layout as layouts
from jaxload._plan.cursor import Cursor, fingerprint, parse_resume
from jaxload._plan.requests import Request
from jaxload._plan.steps import REMEDY, check_last_batch, nothing_left
from jaxload._read.files import File, Storage
from jaxload._read.rows import Stacker, snapshot
from jaxload._read.source import objects
from jaxload._read.stream import Reader, interleaved

T = TypeVar("T")
Items = TypeVar("Items", bound=Sequence[Any])

_OPEN_FILES = 4  # part of the order, so it does not follow the thread count


def split_shard(items: Items, index: int, count: int) -> Items:
    """Share `index` of `count` contiguous, near-equal shares of `items`.

    Examples:
        >>> jaxload.split_shard(["a", "b", "c", "d", "e"], 1, 2)
        ['c', 'd', 'e']
    """
    (index, count), n = layouts.parse_shard((index, count)), len(items)
    if n < count:
        raise ValueError(f"{n} items cannot fill {count} shards. Use fewer shards, or split the items further.")
    return items[n * index // count : n * (index + 1) // count]  # type: ignore[return-value]


def buffer_shuffle(key: jax.Array, iterable: Iterable[T], size: int, *, epoch: int) -> Iterator[T]:
    """Shuffle `iterable` through a buffer of `size` items. A buffer that holds them all gives a uniform shuffle.

    Examples:
        >>> sorted(jaxload.buffer_shuffle(key, iter("abcde"), 3, epoch=0))
        ['a', 'b', 'c', 'd', 'e']
    """
    return through_buffer(Key.of(key).at_epoch(whole("epoch", epoch)), iter(iterable), whole("size", size, 1))


def stream_iter(
    key: jax.Array | None,
    files: Any,
    batch_size: int | tuple[int, ...],
    *,
    epoch: int | None = None,
    read: Reader | None = None,
    buffer_size: int = 10_000,
    num_steps: int | None = None,
    shuffle: bool = True,
    last_batch: str = "partial",
    sharding: Any = None,
    shard: tuple[int, int] | None = None,
    transform: Callable[[Any, Any], Any] | None = None,
    host_transform: Callable[[Any, Any], Any] | None = None,
    resume: Any = 0,
    prefetch: int | None = None,
    threads: int | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Batches:
    """Iterate over files that can only be read from start to end, shuffled through a buffer.

    `read(path)` yields a file's rows; the default yields lines of text. Without `num_steps` the files are read once;
    with it, pass after pass until that step. The other arguments are `epoch_iter`'s.

    Examples:
        >>> _ = pathlib.Path("words.txt").write_text("a\\nb\\nc\\n")
        >>> sorted(np.concatenate(list(jaxload.stream_iter(key, "words.txt", 2, epoch=0))))
        ['a', 'b', 'c']
    """
    settings = Settings()
    with settings(), agreement(spanning(sharding)) as state:
        feed = Feed(key, batch_size, Options(sharding, shard, transform, host_transform, prefetch, threads), settings)
        epoch = whole("epoch", required_epoch(key, epoch))
        steps = None if num_steps is None else whole("num_steps", num_steps)
        check_last_batch(last_batch)
        if not isinstance(shuffle, bool):
            raise ValueError(
                f"A stream takes shuffle=True or False, not {shuffle!r}. For other orders, use epoch_iter."
            )
        if shuffle and key is None:
            raise TypeError("Shuffling needs a key. Pass jax.random.key(seed), or shuffle=False.")
        reader = checked_function("read", read)
        size = whole("buffer_size", buffer_size, 1) if shuffle else 0
        stream = _Stream(feed, Storage(storage_options).files(files), reader, size, epoch)
        if steps is None and (stream.count > 1 or feed.targets.spanning):
            raise ValueError("Shards of a stream end at different times. Pass num_steps, so that none waits for ever.")
        if (
            steps is None
            and last_batch == "partial"
            and (math.prod(feed.shape[:-1]) > 1 or feed.uneven((1,) * len(feed.shape)))
        ):
            raise ValueError(f"A stream's last batch may not split evenly over devices or a batch shape. {REMEDY}")
        mark = fingerprint(feed.key, stream.signature)
        given = parse_resume(resume, lambda *_: mark)
        at, rows = given[:2] if isinstance(given, Cursor) else stream.place_of(given, steps, last_batch)
        rows = 0 if at < epoch else rows
        state(lambda: Facts(feed.key, *stream.signature, feed.shape, (epoch, at, rows, steps)))

    total = None if steps is None else steps * feed.layout.size
    empty = at > epoch or (total is not None and rows >= total)
    length = 0 if empty else None if steps is None else steps - rows // feed.layout.size
    if steps is not None and not empty:
        rows -= rows % feed.layout.size

    def cursor(delivered: int, finished: bool) -> Cursor:
        if empty:
            return given if isinstance(given, Cursor) else Cursor(at, rows, mark)
        # With num_steps, an epoch has no end of its own, so a larger num_steps goes on from here.
        return Cursor(epoch + 1, 0, mark) if finished and steps is None else Cursor(epoch, rows + delivered, mark)

    planned = stream.requests(rows, length, last_batch)
    return Batches(feed.lots(planned, stream.batch, length), length, cursor, functools.partial(stream.spec, last_batch))


class _Stream:
    """One shard's rows in one epoch."""

    def __init__(self, feed: Feed, files: list[File], read: Reader | None, buffer_size: int, epoch: int) -> None:
        self.feed, self.read, self.buffer_size, self.epoch = feed, read, buffer_size, epoch
        self.key = feed.key and feed.key.at_epoch(epoch)
        self._shuffling = self.key if buffer_size else None
        self.index, self.count = _share(feed)
        self.files = [file for file in files if file.size or read]
        names = [(os.path.basename(file.name), file.size) for file in files]
        self.signature = names, (buffer_size, self.count)
        self._stack = Stacker("Make read yield rows of one shape, or give them one in host_transform.")

    @contextlib.contextmanager
    def _pass(self, number: int, files: list[File], index: int = 0, count: int = 1) -> Iterator[Iterator[Any]]:
        """Every `count`-th row of `files`."""
        key = self._shuffling and self._shuffling.child(1 + number)
        if key and count == 1:  # shards that split rows must see them in one order, whatever pass each is in
            files = shuffled(key, files)
        with interleaved(files, self.read, _OPEN_FILES if key else 1, self.feed.budget.threads) as rows:
            rows = itertools.islice(rows, index, None, count)
            yield through_buffer(key.child(self.index), rows, self.buffer_size) if key else rows

    def _passes(self, repeat: bool) -> Generator[Iterator[Any], None, None]:
        files = shuffled(self._shuffling.child(0), self.files) if self._shuffling else self.files
        # Own files if there are enough. If they prove empty, a share of the rows; if that does, all of them.
        shares: list[tuple[Any, ...]] = [(files, self.index, self.count), (files,)]
        if len(files) >= self.count:
            shares.insert(0, (split_shard(files, self.index, self.count),))
        for number in itertools.count():
            with self._pass(number, *shares[0]) as rows:
                first = list(itertools.islice(rows, 1))
                yield itertools.chain(first, rows)
            if not repeat:
                return
            if not first:
                del shares[0]
            if not shares:
                raise ValueError("The files hold no rows, so they cannot fill a batch. Check them, and read.")

    @contextlib.contextmanager
    def rows(self, repeat: bool) -> Iterator[Iterator[Any]]:
        with contextlib.closing(self._passes(repeat)) as passes:
            yield itertools.chain.from_iterable(passes)

    def place_of(self, taken: int, steps: int | None, last_batch: str) -> tuple[int, int]:
        """The epoch and rows after `taken` steps."""
        size = self.feed.layout.size
        if taken and steps is None:
            with self.rows(repeat=False) as everything:
                rows = sum(1 for _ in everything)
            steps = rows // size if last_batch == "drop" else -(-rows // size)
        at, step = divmod(taken, steps) if steps else (0, 0)
        return at, step * size

    def requests(self, start: int, steps: int | None, last_batch: str) -> Generator[Request, None, None]:
        feed, layout = self.feed, self.feed.layout
        with self.rows(repeat=steps is not None) as everything:
            rows = itertools.islice(everything, start * layout.slots.size // layout.size, None)
            for position in itertools.islice(itertools.count(start, layout.size), steps):
                taken = list(itertools.islice(rows, layout.slots.size))
                real = len(taken)
                if real < layout.slots.size:
                    if real and last_batch == "drop" and not position:
                        raise nothing_left(real, layout.size)
                    if not real or last_batch == "drop":
                        return
                    if last_batch == "pad":
                        taken = list(map(snapshot, itertools.islice(itertools.cycle(taken), layout.size)))
                    else:
                        layout = feed.layout_of((*feed.shape[:-1], real))
                mask = (np.arange(len(taken)) < real)[None] if last_batch == "pad" else None
                keys = self.key.examples(position + layout.slots[None]) if self.key and feed.transforming else None
                yield Request(position // feed.layout.size, layout, [taken], mask, keys)

    def batch(self, request: Request) -> Tree:
        if self.feed.host_transform is not None:
            return self.feed.transformed(request.rows[0], request)
        if self.read is None:  # lines of text need no checks
            return objects(request.rows[0])
        return self._stack(request.rows[0], f"Row {{}} of step {request.step}".format)

    def spec(self, last_batch: str) -> Tree:
        with self.feed.settings(), contextlib.closing(self.requests(0, 1, last_batch)) as planned:
            return self.feed.placer.spec(self.feed.blank(last_batch == "pad"), self.batch(next(planned)))


def _share(feed: Feed) -> tuple[int, int]:
    """This process's shard of the stream. Processes whose devices hold the same slots read the same rows."""
    if feed.targets.spanning is None:
        return feed.shard
    processes = {device.process_index for device in feed.targets.spanning.device_set}
    held = {process: tuple(feed.layout_of(feed.shape, process=process).slots.flat) for process in processes}
    distinct = sorted(set(held.values()))
    if any(len(slots) * len(distinct) != math.prod(feed.shape) for slots in distinct):
        raise ValueError("A stream needs processes to hold equal, disjoint parts of a batch. Rearrange the mesh.")
    return distinct.index(held[jax.process_index()]), len(distinct)
