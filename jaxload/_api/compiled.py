"""The loader inside compiled code: `batch_at` and `scan_epoch`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxload._api.feed import spanning
from jaxload._api.iterators import step_iter
from jaxload._api.pure import check_resident, epoch_plan, needs_device
from jaxload._arrays import Array, Tree
from jaxload._checks import checked_function, tracing, whole_or_traced
from jaxload._order.keys import Key
from jaxload._order.run import Run
from jaxload._place import transfer
from jaxload._place.agreement import Facts, agreement, check_processes
from jaxload._place.gather import is_beside, take
from jaxload._place.programs import Programs, programs
from jaxload._place.shardings import Target, Targets, constrain, cut, unsharded
from jaxload._place.transform import apply
from jaxload._plan import layout as layouts
from jaxload._plan.steps import REMEDY, Plan
from jaxload._plan.traced import check_traceable, epoch_table, rows_and_keys
from jaxload._read.data import Data, Range, Resident
from jaxload._read.source import leaf_name


class _Recipe(NamedTuple):
    """How traced row ids become an item."""

    targets: tuple[Target, ...]
    first: Target
    lanes: int
    transform: Programs | None

    def item(self, data: Tree, rows: Array, mask: Array, keys: Array) -> Any:
        leaves, structure = jax.tree.flatten(data)
        batch = structure.unflatten(take(leaf, rows, to, self.lanes) for leaf, to in zip(leaves, self.targets))
        if self.transform:
            batch = apply(self.transform, self.first, rows.ndim, keys, batch)
        return batch if mask is None else (batch, constrain(mask, self.first))


def _recipe(data: Tree, targets: Targets, lanes: int, transform: Any) -> _Recipe:
    function = None if checked_function("transform", transform) is None else programs(transform)
    return _Recipe(tuple(targets.of_leaves(data)), targets.first, lanes, function)


def batch_at(
    key: jax.Array | None,
    data: Any,
    batch_size: int | tuple[int, ...],
    *,
    step: Any,
    shuffle: Any = True,
    sharding: Any = None,
    shard: tuple[int, int] | None = None,
    transform: Callable[[Any, Any], Any] | None = None,
) -> Any:
    """Batch `step` of `step_iter`. Under `jit`, pass `jax.Array`s and an order without a table, such as `"indexed"`.

    Examples:
        >>> at = jax.jit(lambda data, step: jaxload.batch_at(key, data, 4, step=step, shuffle="indexed"))
        >>> at(jnp.arange(10), 1_000_000_000).shape
        (4,)
    """
    step = whole_or_traced("step", step)
    if not tracing(key, data, step):
        options: Any = {"shuffle": shuffle, "sharding": sharding, "shard": shard, "transform": transform}
        return next(step_iter(key, data, batch_size, resume=step, num_steps=step + 1, prefetch=0, **options))
    source, shape, shard = Data(data), layouts.batch_shape(batch_size), layouts.parse_shard(shard)
    check_resident(source, data)
    check_traceable(len(source))
    targets = Targets(sharding, len(shape), uniform=transform is not None)
    layouts.layout(shape, shard, targets.of_batch_axes)
    plan = Plan(Run(None if key is None else Key.of(key), shuffle, len(source), on_device=True), shape)
    plan.check_endless()
    rows, keys = rows_and_keys(plan, step, layouts.layout(shape, shard, ()).slots)
    rows = unsharded(rows, targets.first)  # or the devices would confer on when the order's loop has ended
    return _recipe(data, targets, plan.lanes if shard[1] == 1 else 1, transform).item(data, rows, None, keys)


def scan_epoch(
    key: jax.Array | None,
    data: Any,
    batch_size: int | tuple[int, ...],
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    *,
    epoch: Any = None,
    shuffle: Any = True,
    last_batch: str = "partial",
    sharding: Any = None,
    transform: Callable[[Any, Any], Any] | None = None,
) -> tuple[Any, Any]:
    """Run `f(carry, batch)` over `epoch_iter`'s batches in one compiled `lax.scan`, and return `(carry, ys)`.

    Examples:
        >>> total, sums = jaxload.scan_epoch(key, np.arange(10), 4, lambda c, x: (c + x.sum(), x.sum()), 0, epoch=0)
        >>> int(total), sums.shape
        (45, (3,))
    """
    traced = tracing(key, data, init, epoch)
    with jax.transfer_guard("allow"), agreement(None if traced else spanning(sharding)) as state:
        source, shape = Data(data), layouts.batch_shape(batch_size)
        targets = Targets(sharding, len(shape), uniform=transform is not None)
        if not traced:
            check_processes(targets.spanning, targets.first is not None, None)
        layouts.layout(shape, (0, 1), targets.of_batch_axes)
        uneven = functools.partial(layouts.uneven, shard=(0, 1), shardings=targets.of_batch_axes)
        plan = epoch_plan(key, len(source), shape, epoch, shuffle, last_batch, uneven)
        data = _on_devices(source, data, None if traced else targets.first)
        recipe, step = _recipe(data, targets, plan.lanes, transform), programs(checked_function("f", f))
        leaves = [(leaf.shape[1:], str(leaf.dtype)) for leaf in jax.tree.leaves(data)]
        state(lambda: Facts(plan.run.key, len(source), plan.signature(0, 0), shape, plan.epoch, leaves, last_batch))
    with jax.transfer_guard("allow"):
        tables = [
            epoch_table(plan, stretch, layouts.layout(stretch.shape, (0, 1), ()).slots, transform is not None)
            for stretch in plan.stretches()
        ]
        return (functools.partial(_scan, step, recipe) if traced else step.built(_compiled_scan, recipe))(
            data, init, *tables
        )


def _on_devices(source: Data, data: Tree, first: Target) -> Tree:
    """Every leaf whole, where a batch on `first` can be gathered from it."""
    everywhere = cut(first, 0)

    def placed(index: int, leaf: Any) -> jax.Array:
        name, part = functools.partial(leaf_name, source.structure, index), source.sources[index]
        if isinstance(part, Resident):
            if first is None or is_beside(leaf, first):
                return leaf
            return transfer.put(leaf, everywhere)
        if not isinstance(leaf, np.ndarray) and not isinstance(part, Range):
            raise needs_device(name(), leaf)
        values = part.take(np.arange(len(part))) if isinstance(part, Range) else np.asarray(leaf)
        if not transfer.fits_device(values.dtype):
            raise TypeError(f"No device can hold {name()}, whose dtype is {values.dtype}. Leave it out of the data.")
        # A copy, since the scan may still be running when the caller next writes to the array.
        return transfer.put(np.array(transfer.narrow(values, transfer.device_dtype(values.dtype), name)), everywhere)

    return source.structure.unflatten(map(placed, range(len(source.sources)), jax.tree.leaves(data)))


def _scan(f: Programs, recipe: _Recipe, data: Tree, init: Any, full: Any, last: Any = None) -> tuple[Any, Any]:
    def step(carry: Any, table: Any) -> tuple[Any, Any]:
        return f(carry, recipe.item(data, *table))

    if last is not None and last[0].shape[1:] == full[0].shape[1:]:
        full, last = jax.tree.map(lambda *parts: jnp.concatenate(parts), full, last), None
    carry, ys = jax.lax.scan(step, init, full)
    if last is None:
        return carry, ys
    carry, y = jax.lax.scan(step, carry, last)
    for usual, short in zip(jax.tree.leaves(ys), jax.tree.leaves(y)):
        if usual.shape[1:] != short.shape[1:]:
            raise ValueError(
                f"The last batch has only {last[0].size} rows, so f's output changes shape from {usual.shape[1:]} to "
                f"{short.shape[1:]} and cannot be stacked. {REMEDY}"
            )
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), ys, y)


def _compiled_scan(f: Programs, recipe: _Recipe) -> Any:
    return jax.jit(functools.partial(_scan, f, recipe))
