"""What every iterator shares: its options, and reading and placing ahead of the consumer."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.profiler import TraceAnnotation

from jaxload._api.batches import Ready
from jaxload._arrays import Tree
from jaxload._checks import checked_function, tracing, whole
from jaxload._order.keys import Key
from jaxload._place.agreement import check_processes
from jaxload._place.placer import STACK, Parcel, Placer, blank
from jaxload._place.settings import Settings
from jaxload._place.shardings import Targets
from jaxload._place.transform import generators
from jaxload._plan import layout as layouts
from jaxload._plan.requests import Request, in_groups
from jaxload._read.rows import Stacker, read_each
from jaxload._threads import CORES, ahead

PREFETCH_BYTES = 128 * 2**20
_GROUP_BYTES = 8 * 2**20
_GROUP_BATCHES = 128
_OBJECT_BYTES = 2**11  # a guess, which also keeps the objects of a group within the processor's caches

Read = Callable[[Request], Tree]


class Options(NamedTuple):
    sharding: Any = None
    shard: Any = None
    transform: Any = None
    host_transform: Any = None
    prefetch: Any = None
    threads: Any = None


def spanning(sharding: Any) -> Any:
    """The first of these shardings that covers several processes, if any does."""
    return Targets(sharding, 0).spanning


def required_epoch(key: Any, epoch: Any) -> Any:
    if epoch is None and key is not None:
        raise TypeError("With a key, epoch is required: pass epoch=0, then epoch=1 and so on, for a new order each.")
    return 0 if epoch is None else epoch


class Feed:
    def __init__(self, key: Any, batch_size: Any, options: Options, settings: Settings) -> None:
        self.key, self.settings = None if key is None else Key.of(key), settings
        if self.key and tracing(self.key.data):
            raise TypeError("An iterator cannot run under jit or vmap. There, use scan_epoch or batch_at.")
        self.shape, self.shard = layouts.batch_shape(batch_size), layouts.parse_shard(options.shard)
        self.transform = checked_function("transform", options.transform)
        self.host_transform = checked_function("host_transform", options.host_transform)
        self.transforming = self.transform is not None or self.host_transform is not None
        self.targets = Targets(options.sharding, len(self.shape), self.transforming, self.host_transform is None)
        check_processes(self.targets.spanning, self.targets.first is not None, options.shard)
        self.layout_of = functools.partial(layouts.layout, shard=self.shard, shardings=self.targets.of_batch_axes)
        self.uneven = functools.partial(layouts.uneven, shard=self.shard, shardings=self.targets.of_batch_axes)
        self.layout = self.layout_of(self.shape)
        self.placer = Placer(self.targets, self.transform, settings)
        self.prefetch = None if options.prefetch is None else whole("prefetch", options.prefetch)
        self._threads = None if options.threads is None else whole("threads", options.threads)
        self.group = 1
        self._batch_bytes = self._copies = 0  # in a batch, if known: all, and those that are not Python objects
        remedy = "Make host_transform return the same leaves, shapes and dtypes for every example."
        self._stackers = defaultdict[int | None, Stacker](lambda: Stacker(remedy))  # one for each bucket

    def group_like(self, template: Tree) -> None:
        """Read several batches at once, which is for data that allows it, given as leaves of any length."""
        objects = 0
        for leaf in jax.tree.leaves(template):
            values = self.layout.slots.size * math.prod(leaf.shape[1:])
            if leaf.dtype == object:
                objects += values
            else:
                self._copies += values * leaf.dtype.itemsize
        self._batch_bytes = max(1, self._copies + objects * _OBJECT_BYTES)
        most = _GROUP_BATCHES if self.prefetch is None else min(_GROUP_BATCHES, self.prefetch // 3)
        group = max(1, min(most, _GROUP_BYTES // self._batch_bytes))
        spread = self.targets.first is not None and self.targets.first.num_devices > 1  # which uses threads anyway
        self.placer.stack = min(2 * STACK if spread else STACK, group)
        self.group = group - group % self.placer.stack

    @property
    def threads(self) -> int:
        if self.prefetch == 0 or self._threads is not None:
            return 0 if self.prefetch == 0 else self._threads or 0
        if not self._batch_bytes:  # users' code may wait for storage rather than compute
            return max(4, min(CORES, 16))
        return max(1, min(CORES - (self.group > 1), 8))  # small batches keep the consumer's core busy

    def transformed(self, examples: Sequence[Tree], request: Request) -> Tree:
        """`host_transform` of each example, stacked."""
        transform, name = self.host_transform, f"host_transform, example {{}} of step {request.step}".format
        pairs = zip(generators(request.keys), examples)
        return self._stackers[request.width](read_each(lambda pair: transform(*pair), pairs, name), name)

    def blank(self, padded: bool) -> Request:
        return blank(self.layout, padded, self.transforming and self.key is not None)

    def lots(self, requests: Iterator[Request], read: Read, steps: int | None) -> Generator[Ready, None, None]:
        task = functools.partial(self._work, read)
        # Large copies let go of the GIL, so threads need no trial.
        large = self._copies * min(2**63 if steps is None else steps, 8 * self.group) > _GROUP_BYTES
        work = ahead(task, self._planned(requests), self.threads, self._depth, self._threads is None and not large)
        with contextlib.closing(work):
            while True:
                with TraceAnnotation("jaxload.wait"):
                    result = next(work, None)
                if result is None:
                    return
                for parcel in result:
                    if isinstance(parcel, Exception):
                        raise parcel
                    for items in self.placer.deliver(parcel):
                        yield items, parcel.rows, parcel.bytes

    def _planned(self, requests: Iterator[Request]) -> Iterator[Request]:
        groups = in_groups(requests, self.placer.stack, self.group)
        while True:
            with self.settings(), TraceAnnotation("jaxload.plan"):
                request = next(groups, None)
            if request is None:
                return
            yield request

    def _work(self, read: Read, request: Request) -> list[Parcel | Exception]:
        count = len(request.rows)
        try:
            with self.settings(), TraceAnnotation("jaxload.read"):
                return [self.placer.send(request, read(request))]
        except Exception as error:
            if count == 1:
                error.add_note(f"Raised while jaxload was loading step {request.step}.")
                raise
        # The batches before the faulty one are still owed to the consumer.
        results: list[Parcel | Exception] = []
        for index in range(count):
            try:
                results += self._work(read, request.part(index, index + 1))
            except Exception as error:
                return [*results, error]
        return results

    def _depth(self, latest: list[Parcel | Exception] | None) -> int:
        """How many groups may be under way."""
        if self.prefetch is not None:
            return max(1, (self.prefetch + 1) // self.group - 1)
        size = self.group * (latest[0].bytes if latest and isinstance(latest[0], Parcel) else self._batch_bytes)
        if not size and latest is None:
            return 1  # until the size of a batch is known
        return max(2, min(self.threads + 2, PREFETCH_BYTES // max(1, size)))
