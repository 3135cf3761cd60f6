"""What every iterator shares: its options, and reading and placing ahead of the consumer."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

from jax.profiler import TraceAnnotation

from jaxload._api.batches import Ready
from jaxload._api.budget import Budget
from jaxload._arrays import Tree
from jaxload._checks import checked_function, tracing
from jaxload._order.keys import Key
from jaxload._place.agreement import check_processes
from jaxload._place.placer import Parcel, Placer, blank
from jaxload._place.settings import Settings
from jaxload._place.shardings import Targets
from jaxload._place.transform import generators
from jaxload._plan import layout as layouts
from jaxload._plan.requests import Request, in_groups
from jaxload._read.rows import Stacker, read_each
from jaxload._threads import ahead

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
        self.budget = Budget(options.prefetch, options.threads)
        remedy = "Make host_transform return the same leaves, shapes and dtypes for every example."
        self._stackers = defaultdict[int | None, Stacker](lambda: Stacker(remedy))  # one for each bucket

    def group_like(self, template: Tree) -> None:
        """Read several batches at once, which is for data that allows it, given as leaves of any length."""
        self.budget.fit(template, self.layout.slots.size, self.targets.first.num_devices if self.targets.first else 1)
        self.placer.stack = self.budget.stack

    def transformed(self, examples: Sequence[Tree], request: Request) -> Tree:
        """`host_transform` of each example, stacked."""
        transform, name = self.host_transform, f"host_transform, example {{}} of step {request.step}".format
        pairs = zip(generators(request.keys), examples)
        return self._stackers[request.width](read_each(lambda pair: transform(*pair), pairs, name), name)

    def blank(self, padded: bool) -> Request:
        return blank(self.layout, padded, self.transforming and self.key is not None)

    def lots(self, requests: Iterator[Request], read: Read, steps: int | None) -> Generator[Ready, None, None]:
        task, budget = functools.partial(self._work, read), self.budget
        work = ahead(task, self._planned(requests), budget.threads, budget.depth, budget.paced(steps))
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
        groups = in_groups(requests, self.budget.sizes(), self.budget.stack)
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
                parcel = self.placer.send(request, read(request))
            self.budget.batch_bytes = parcel.bytes
            return [parcel]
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
