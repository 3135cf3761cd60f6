"""What every iterator does with its arguments: check them, and put a pipeline together."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxload._arrays import leaf_name
from jaxload._checks import checked_int, checked_transform, is_traced, tracing
from jaxload._engine.batches import Batches
from jaxload._engine.loader import HostTransform, Loader
from jaxload._engine.pipeline import Executor, Pipeline
from jaxload._engine.read_ahead import ReadAhead
from jaxload._hints import Hints
from jaxload._order.keys import Key
from jaxload._place import transfer
from jaxload._place.agreement import Facts, agreement, check_processes
from jaxload._place.pinned import memory_for
from jaxload._place.placer import Placer
from jaxload._place.routes import is_on_host
from jaxload._place.settings import Settings
from jaxload._place.shardings import Targets
from jaxload._place.transforms import Transforms
from jaxload._plan import layout as layouts
from jaxload._plan.plan import Plan
from jaxload._source.arrays import Array, Range
from jaxload._source.data import Data, apart_from_devices
from jaxload._source.reader import Reader
from jaxload._threads import WAITING_THREADS, Threads
from jaxload._workers.pool import Workers

_QUICK_CHECK = 2**17  # values


class Options(NamedTuple):
    """The arguments that all three iterators take."""

    sharding: Any
    shard: Any
    transform: Any
    host_transform: Any
    batch_transform: Any
    max_bad_rows: Any
    prefetch: Any
    threads: Any
    workers: Any


def spanning(sharding: Any) -> Any:
    """The first of these shardings that covers several processes, if any does."""
    return None if sharding is None else Targets(sharding, 0).spanning


def required_epoch(key: Any, epoch: Any) -> Any:
    if epoch is None and key is not None:
        raise TypeError("With a key, epoch is required: pass epoch=0, then epoch=1 and so on, for a new order each.")
    return 0 if epoch is None else epoch


@contextlib.contextmanager
def calling(key: Any, rank: Callable[[], int], options: Options) -> Iterator["Call"]:
    """The body of an iterator's function. Processes that share a mesh all raise if one does, or if they differ."""
    settings = Settings()
    with settings(), agreement(spanning(options.sharding)) as state:
        yield Call(key, rank(), options, settings, state)


class Call:
    """One call of an iterator's function, with its checked arguments."""

    def __init__(self, key: Any, rank: int, options: Options, settings: Settings, state: Callable[..., None]) -> None:
        self.key, self.options, self._settings, self._state = (
            None if key is None else Key.of(key),
            options,
            settings,
            state,
        )
        if self.key and tracing(self.key.data):
            raise TypeError("An iterator cannot run under jit or vmap. There, use scan_epoch or batch_at.")
        functions = [checked_transform(name, getattr(options, name)) for name in Options._fields[2:5]]
        self.shard, self._on_host = layouts.parse_shard(options.shard), options.host_transform is not None
        self.tolerant = checked_int("max_bad_rows", options.max_bad_rows) > 0
        self.targets = Targets(options.sharding, rank, any(fn is not None for fn in functions), not self._on_host)
        check_processes(self.targets.spanning, self.targets.first is not None, options.shard)
        self.layout_of = functools.partial(layouts.layout, shard=self.shard, shardings=self.targets.of_batch_axes)
        self.uneven = functools.partial(layouts.uneven, shard=self.shard, shardings=self.targets.of_batch_axes)

    def apart(self, data: Reader) -> tuple[Reader, Any]:
        """What is read on the host, and the arrays that devices gather."""
        if is_traced([getattr(leaf, "array", None) for leaf in _leaves(data)]):
            raise TypeError("An iterator cannot take traced data. Inside jit, use scan_epoch or batch_at.")
        return (data, None) if self._on_host else apart_from_devices(data)

    def batches(self, source: Reader, resident: Any, plan: Plan) -> Batches:
        options, keyed = self.options, self.key is not None
        layout, workers = self.layout_of(plan.shape), checked_int("workers", options.workers)
        for shape, _ in plan.kinds():
            self.layout_of(shape)
        if self._on_host:
            source = HostTransform(source, options.host_transform, keyed, plan.extremes)
        known = None if source.computes else source.spec
        size = _batch_bytes(known, resident, layout.slots.size)
        read_ahead = ReadAhead(options.prefetch, options.threads, workers, source, layout.slots.size, size, plan.length)
        threads = Threads(read_ahead.threads, self._settings)
        lanes = len(np.unique(layout.slots // (plan.size // plan.lanes))) if plan.lanes > 1 else 1
        share = layout.slots.size * plan.lanes / (lanes * plan.size)
        hints = Hints(threads, (options.threads or 0) < 2, 0, *plan.locality, share, lanes / plan.lanes, id(plan))
        hints = hints if workers else hints._replace(empty=memory_for(known, self.targets.every))
        source.check(0, len(source), hints)
        loader = Loader(source, hints, self.tolerant)
        in_each = WAITING_THREADS * source.remote if options.threads is None else options.threads // max(1, workers)
        pool = Workers(workers, loader, source, in_each, hints.in_blocks) if workers else None
        executor = Executor(loader, threads, pool)
        transforms = None
        if options.transform is not None or options.batch_transform is not None:
            transforms = Transforms(options.transform, options.batch_transform, self.key, self.targets.first)
        own_lanes, masked = plan.fixed_lanes if self.shard[1] == 1 else 1, plan.padded or self.tolerant
        placer = Placer(
            self.targets, resident, transforms, masked, keyed, own_lanes, self.tolerant, read_ahead.unhurried
        )
        with_keys = keyed and (self._on_host or options.transform is not None)
        pipeline = Pipeline(
            plan, self.layout_of, with_keys, read_ahead, executor, placer, self._settings, options.max_bad_rows
        )
        if known is not None:
            pipeline.prepare(known, every_kind=transforms is not None)
            _check_values(source)
        elif transforms and plan.length != 0:
            pipeline.prepare(None, every_kind=True)
        others = (
            [fn is None for fn in options[2:5]],
            self.tolerant,
            jax.tree.map(jax.typeof, resident) if self.targets.spanning else None,
        )
        shapes, steps = list(plan.kinds())[:1], (plan.begin, plan.length, plan.padded)
        self._state(
            lambda: Facts(self.key, len(source), plan.signature((2**63, 0)), shapes, steps, repr(known), others)
        )
        return Batches(pipeline)


def _leaves(data: Reader) -> Any:
    return data.sources if type(data) is Data else [data]


def _batch_bytes(spec: Any, resident: Any, rows: int) -> int | None:
    """The bytes that reading a batch takes, if the spec tells."""
    leaves = jax.tree.leaves(spec)
    if not leaves or any(leaf.ragged or leaf.dtype == object for leaf in leaves):
        return None
    of_arrays = sum(array.nbytes // max(1, len(array)) for array in jax.tree.leaves(resident) if is_on_host(array))
    return rows * (of_arrays + sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves))


def _check_values(source: Reader) -> None:
    """Where that takes no time, find a value that will not fit a device now, and not in the middle of the epoch."""
    for index, leaf in enumerate(_leaves(source)):
        if isinstance(leaf, Range) and len(leaf):
            values = np.array([leaf.values[0], leaf.values[-1]])
        elif isinstance(leaf, Array) and leaf.array.size <= _QUICK_CHECK and transfer.fits_device(leaf.array.dtype):
            values = leaf.array
        else:
            continue
        name = functools.partial(leaf_name, getattr(source, "structure", jax.tree.structure(0)), index)
        transfer.narrow(values, transfer.device_dtype(values.dtype), name)
