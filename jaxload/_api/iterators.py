"""`epoch_iter` and `step_iter`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxload._api.batches import Batches
from jaxload._api.datasets import Mix
from jaxload._api.feed import Feed, Options, required_epoch, spanning
from jaxload._arrays import Tree
from jaxload._checks import is_traced, whole
from jaxload._order.mixture import MixedRun
from jaxload._order.run import Run
from jaxload._place import transfer
from jaxload._place.agreement import Facts, agreement
from jaxload._place.settings import Settings
from jaxload._plan.buckets import BucketPlan, Buckets
from jaxload._plan.cursor import Cursor, fingerprint, parse_resume
from jaxload._plan.requests import Request, requests
from jaxload._plan.steps import EpochPlan, Plan
from jaxload._read.chunked import NEARBY, Nearby
from jaxload._read.data import Data, Dense, Range
from jaxload._read.rows import pad_ragged, unstack
from jaxload._read.source import NO_ROWS, leaf_name, own

_ENDLESS = 2**63
_QUICK_CHECK = 2**17  # values


def epoch_iter(
    key: jax.Array | None,
    data: Any,
    batch_size: int | tuple[int, ...],
    *,
    epoch: int | None = None,
    shuffle: Any = True,
    last_batch: str = "partial",
    sharding: Any = None,
    shard: tuple[int, int] | None = None,
    transform: Callable[[Any, Any], Any] | None = None,
    host_transform: Callable[[Any, Any], Any] | None = None,
    resume: Any = 0,
    prefetch: int | None = None,
    threads: int | None = None,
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
        host_transform: Python code `host_transform(rng, example)`, run on the reader threads.
        resume: Where the run goes on: the steps taken since epoch 0, or a `Cursor`. Pass it to every epoch.
        prefetch: The most batches to read ahead. By default, a bounded number of bytes.
        threads: How many threads read. With 0, `next` does.
    """
    settings = Settings()
    with settings(), agreement(spanning(sharding)) as state:
        feed = Feed(key, batch_size, Options(sharding, shard, transform, host_transform, prefetch, threads), settings)
        source, epoch = Data(data), whole("epoch", required_epoch(key, epoch))
        plan: EpochPlan
        if isinstance(shuffle, Buckets):
            plan = BucketPlan(Run(feed.key, True, len(source)), feed.shape, epoch, last_batch, feed.uneven, shuffle)
        else:
            plan = EpochPlan(_run(feed, source, shuffle, epoch), feed.shape, epoch, last_batch, feed.uneven)
        loader = _Loader(feed, source, plan)
        given = parse_resume(resume, loader.fingerprint)
        if isinstance(given, Cursor):
            at, rows = given[:2]
        else:
            at, step = divmod(given, plan.steps) if plan.steps else (0, 0)
            rows = plan.rows_before(step)
        start = 0 if at < epoch else plan.steps if at > epoch else min(plan.steps, plan.step_at(rows))
        state(lambda: loader.facts((epoch, start, plan.steps, last_batch)))

    def cursor(delivered: int, _: bool) -> Cursor:
        if start == plan.steps:
            return given if isinstance(given, Cursor) else loader.cursor(at, rows)
        taken = plan.rows_before(start) + delivered
        return loader.cursor(epoch + 1, 0) if plan.step_at(taken) >= plan.steps else loader.cursor(epoch, taken)

    return loader.batches(start, plan.steps, cursor)


def step_iter(
    key: jax.Array | None,
    data: Any,
    batch_size: int | tuple[int, ...],
    *,
    num_steps: int | None = None,
    shuffle: Any = True,
    sharding: Any = None,
    shard: tuple[int, int] | None = None,
    transform: Callable[[Any, Any], Any] | None = None,
    host_transform: Callable[[Any, Any], Any] | None = None,
    resume: Any = 0,
    prefetch: int | None = None,
    threads: int | None = None,
) -> Batches:
    """Iterate over epoch after epoch in full batches, for ever or until step `num_steps`.

    `data` may be a `mix`. The other arguments are `epoch_iter`'s.

    Examples:
        >>> [batch.tolist() for batch in jaxload.step_iter(None, range(5), 3, num_steps=3, shuffle=False)]
        [[0, 1, 2], [3, 4, 0], [1, 2, 3]]
    """
    settings = Settings()
    with settings(), agreement(spanning(sharding)) as state:
        feed = Feed(key, batch_size, Options(sharding, shard, transform, host_transform, prefetch, threads), settings)
        source = Data(data.source if isinstance(data, Mix) else data)
        if isinstance(data, Mix):
            plan = Plan(MixedRun(feed.key, shuffle, data.sizes, data.schedule), feed.shape)
        else:
            plan = Plan(_run(feed, source, shuffle, 0), feed.shape)
        length = plan.check_endless()
        loader = _Loader(feed, source, plan)
        given = parse_resume(resume, loader.fingerprint)
        start = (given.epoch * length + given.rows) // plan.size if isinstance(given, Cursor) else given
        if start * plan.size >= 2**62:
            raise ValueError(f"Step {start} in batches of {plan.size} lies beyond row 2**62 of the run. Check resume.")
        stop = _ENDLESS if num_steps is None else whole("num_steps", num_steps)
        state(lambda: loader.facts((start, stop)))

    def cursor(delivered: int, _: bool) -> Cursor:
        if start >= stop and isinstance(given, Cursor):
            return given
        return loader.cursor(*divmod(start * plan.size + delivered, length))

    return loader.batches(start, max(start, stop), cursor)


def _run(feed: Feed, source: Data, shuffle: Any, epoch: int) -> Run:
    arrays = source.resident
    if is_traced(arrays):
        raise TypeError("An iterator cannot take traced data. Inside jit, use scan_epoch or batch_at.")
    resident = len(arrays) == len(source.sources) and feed.host_transform is None and len(source) < 2**30
    on_device = resident and not any(transfer.shares_host_memory(transfer.a_device(x.sharding)) for x in arrays)
    return Run(feed.key, shuffle, len(source), epoch, on_device)


def _check_values(source: Data) -> None:
    """Where that takes no time, find a value that will not fit a device now, and not in the middle of the epoch."""
    for index, leaf in enumerate(source.sources):
        if isinstance(leaf, Range) and len(leaf):
            values = leaf.take(np.array([0, len(leaf) - 1]))
        elif isinstance(leaf, Dense) and leaf.array.size <= _QUICK_CHECK and transfer.fits_device(leaf.array.dtype):
            values = leaf.array
        else:
            continue
        name = functools.partial(leaf_name, source.structure, index)
        transfer.narrow(values, transfer.device_dtype(values.dtype), name)


class _Loader:
    """A plan's requests, read from a source."""

    def __init__(self, feed: Feed, source: Data, plan: Plan) -> None:
        self.feed, self.source, self.plan = feed, source, plan
        feed.placer.lanes = plan.lanes if feed.shard[1] == 1 else 1
        self._template = None
        if source.bulk and feed.host_transform is None and not isinstance(plan, BucketPlan):
            self._template = source.take_host(NO_ROWS)
            feed.group_like(self._template)
            feed.placer.check(feed.blank(plan.padded), self._template)
            _check_values(source)

    def fingerprint(self, epoch: int, rows: int) -> int:
        with self.feed.settings():
            return fingerprint(self.feed.key, self.plan.signature(epoch, rows))

    def cursor(self, epoch: int, rows: int) -> Cursor:
        return Cursor(epoch, rows, self.fingerprint(epoch, rows))

    def facts(self, steps: Any) -> Facts:
        feed, leaves = self.feed, jax.tree.leaves(self._template)
        described = [(leaf.shape[1:], str(leaf.dtype)) for leaf in leaves]
        others = feed.transforming, feed.budget.group if self.source.resident else None
        order = self.plan.signature(_ENDLESS, 0)
        return Facts(feed.key, len(self.source), order, feed.shape, steps, described, others)

    def batches(self, start: int, stop: int, cursor: Callable[[int, bool], Cursor]) -> Batches:
        feed, steps = self.feed, None if stop == _ENDLESS else stop - start
        planned = requests(self.plan, start, stop, feed.layout_of, feed.budget.group, feed.transforming)
        return Batches(feed.lots(planned, self._read, steps), steps, cursor, functools.partial(self._spec, start, stop))

    def _read(self, request: Request) -> Tree:
        nearby = self.plan.run.order.nearby
        token = NEARBY.set(None if nearby is None else Nearby(nearby, (id(self), request.epoch)))
        try:
            rows = request.rows.ravel() if isinstance(request.rows, np.ndarray) else request.rows
            batch = self.source.take_host(rows) if self.feed.host_transform is None else self.source.take(rows)
        finally:
            NEARBY.reset(token)
        batch = batch if request.width is None else pad_ragged(batch, request.width)
        batch = own(batch) if self.source.lends else batch
        return batch if self.feed.host_transform is None else self.feed.transformed(unstack(batch), request)

    def _spec(self, start: int, stop: int) -> Tree:
        feed, template = self.feed, self._template
        with feed.settings():
            if template is None:  # only a read shows what users' code returns: one row that is due anyway
                first = start if start < stop else 0
                request = next(requests(self.plan, first, first + 1, feed.layout_of, 1, feed.transforming), None)
                if request is None:
                    raise ValueError("The data has no rows, so there is no telling what a batch of it looks like.")
                keys = None if request.keys is None else request.keys.reshape(-1, 2)[:1]
                template = self._read(request._replace(rows=request.rows.reshape(-1)[:1], keys=keys))
            return feed.placer.spec(feed.blank(self.plan.padded), template)
