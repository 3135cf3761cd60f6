"""The loader inside compiled code: `batch_at` and `scan_epoch`."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxload._api.iterators import step_iter
from jaxload._api.options import spanning
from jaxload._api.pure import check_resident, epoch_plan, needs_device
from jaxload._arrays import Array, Tree, leaf_name
from jaxload._checks import checked_function, checked_int_or_traced, checked_transform, tracing
from jaxload._order.keys import Key
from jaxload._order.run import Run
from jaxload._place import transfer
from jaxload._place.agreement import Facts, agreement, check_processes
from jaxload._place.gather import is_beside, take
from jaxload._place.shardings import Target, Targets, cut, unsharded
from jaxload._place.transforms import Stage, Transforms
from jaxload._plan import layout as layouts
from jaxload._plan.last_batch import REMEDY
from jaxload._plan.positions import StepPlan
from jaxload._plan.traced import check_traceable, epoch_table, rows_and_keys
from jaxload._source.data import as_reader
from jaxload.typing import BatchSize, BatchTransform, Data, LastBatch, Shard, Sharding, Shuffle, Transform

_MOST_SCANS = 8
_scans: dict[int, dict[Any, Any]] = {}  # for each living `f`, by its id, the scans that have been compiled with it


class _Recipe(NamedTuple):
    """How traced row ids become an item."""

    targets: tuple[Target, ...]
    lanes: int
    stage: Stage

    def item(self, data: Tree, constants: Any, rows: Array, mask: Array, keys: Array, step: Array) -> Any:
        leaves, structure = jax.tree.flatten(data)
        batch = structure.unflatten(take(leaf, rows, to, self.lanes) for leaf, to in zip(leaves, self.targets))
        return self.stage(constants, batch, mask, keys, step)


def _recipe(data: Tree, targets: Targets, lanes: int, transforms: Transforms, shape: Any, masked: bool) -> Any:
    """The recipe for batches of `shape`, and its constants."""
    checked_transform("transform", transforms.transform)
    checked_transform("batch_transform", transforms.batch_transform)
    plain = transforms.transform is None and transforms.batch_transform is None
    batch = None if plain else jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape + x.shape[1:], x.dtype), data)
    stage, constants = transforms.stage(batch, shape, masked)
    return _Recipe(tuple(targets.of_leaves(data)), lanes, stage), constants


def batch_at(
    key: jax.Array | None,
    data: Data,
    batch_size: BatchSize,
    *,
    step: int | jax.Array,
    shuffle: Shuffle = True,
    sharding: Sharding | None = None,
    shard: Shard | None = None,
    transform: Transform | None = None,
    batch_transform: BatchTransform | None = None,
) -> Any:
    """Batch `step` of `step_iter`. Under `jit`, pass `jax.Array`s and an order without a table, such as `"indexed"`.

    Examples:
        >>> at = jax.jit(lambda data, step: jaxload.batch_at(key, data, 4, step=step, shuffle="indexed"))
        >>> at(jnp.arange(10), 1_000_000_000).shape
        (4,)
    """
    number = checked_int_or_traced("step", step)
    if not tracing(key, data, number):
        options: Any = {"shuffle": shuffle, "sharding": sharding, "shard": shard, "prefetch": 0}
        options |= {"transform": transform, "batch_transform": batch_transform}
        return next(step_iter(key, data, batch_size, resume=number, num_steps=number + 1, **options))
    n, shape, share = len(as_reader(data)), layouts.batch_shape(batch_size), layouts.parse_shard(shard)
    check_resident(data)
    check_traceable(n)
    targets = Targets(sharding, len(shape), uniform=transform is not None or batch_transform is not None)
    layouts.layout(shape, share, targets.of_batch_axes)
    plan = StepPlan(Run(None if key is None else Key.of(key), shuffle, n, on_device=True), {0: shape})
    rows, keys = rows_and_keys(plan, number, layouts.layout(shape, share, ()).slots)
    rows = unsharded(rows, targets.first)  # or the devices would confer on when the order's loop has ended
    transforms = Transforms(transform, batch_transform, plan.key, targets.first, traced=True)
    recipe, constants = _recipe(data, targets, plan.fixed_lanes if share[1] == 1 else 1, transforms, rows.shape, False)
    steps = transforms.step_argument(number + np.zeros(1, np.int32))
    return recipe.item(data, constants, rows, None, keys, None if steps is None else steps[0])


def scan_epoch[Carry](
    key: jax.Array | None,
    data: Data,
    batch_size: BatchSize,
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    *,
    epoch: int | jax.Array | None = None,
    shuffle: Shuffle = True,
    last_batch: LastBatch = "partial",
    sharding: Sharding | None = None,
    transform: Transform | None = None,
    batch_transform: BatchTransform | None = None,
) -> tuple[Carry, Any]:
    """Run `f(carry, batch)` over `epoch_iter`'s batches in one compiled `lax.scan`, and return `(carry, ys)`.

    Examples:
        >>> total, sums = jaxload.scan_epoch(key, np.arange(10), 4, lambda c, x: (c + x.sum(), x.sum()), 0, epoch=0)
        >>> int(total), sums.shape
        (45, (3,))
    """
    traced = tracing(key, data, init, epoch)
    with jax.transfer_guard("allow"):
        with agreement(None if traced else spanning(sharding)) as state:
            n, shape = len(as_reader(data)), layouts.batch_shape(batch_size)
            targets = Targets(sharding, len(shape), uniform=transform is not None or batch_transform is not None)
            if not traced:
                check_processes(targets.spanning, targets.first is not None, None)
            layouts.layout(shape, (0, 1), targets.of_batch_axes)
            uneven = functools.partial(layouts.uneven, shard=(0, 1), shardings=targets.of_batch_axes)
            plan = epoch_plan(key, n, shape, epoch, shuffle, last_batch, uneven)
            data = _on_devices(data, None if traced else targets.first)
            checked_function("f", f)
            leaves = [(leaf.shape[1:], leaf.dtype) for leaf in jax.tree.leaves(data)]
            state(lambda: Facts(plan.key, n, plan.signature((0, 0)), shape, plan.epoch, leaves, last_batch))
        transforms, recipes, inputs = Transforms(transform, batch_transform, plan.key, targets.first, traced), [], []
        for stretch in plan.stretches:
            recipe, constants = _recipe(data, targets, plan.fixed_lanes, transforms, stretch.shape, plan.padded)
            table = epoch_table(plan, stretch, layouts.layout(stretch.shape, (0, 1), ()).slots, transform is not None)
            numbers = batch_transform and plan.epoch * plan.steps + np.arange(stretch.start, stretch.stop)
            recipes.append(recipe)
            inputs.append((constants, (*table, transforms.step_argument(numbers))))
        scan = functools.partial(_scan, f, tuple(recipes)) if traced else _compiled_scan(f, tuple(recipes))
        return scan(data, init, inputs)


def _on_devices(data: Tree, first: Target) -> Tree:
    """Every leaf whole, where a batch on `first` can be gathered from it."""
    (leaves, structure), everywhere = jax.tree.flatten(data), cut(first, 0)

    def placed(index: int, leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array):
            return leaf if first is None or is_beside(leaf, first) else transfer.put(leaf, everywhere)
        name = functools.partial(leaf_name, structure, index)
        if not isinstance(leaf, np.ndarray | range):
            raise needs_device(name(), leaf)
        if not transfer.fits_device((values := as_reader(leaf)[:]).dtype):  # a copy, which the caller cannot change
            raise TypeError(f"No device can hold {name()}, whose dtype is {values.dtype}. Leave it out of the data.")
        return transfer.put(transfer.narrow(values, transfer.device_dtype(values.dtype), name), everywhere)

    return structure.unflatten(map(placed, range(len(leaves)), leaves))


def _scan(f: Callable[..., Any], recipes: tuple[_Recipe, ...], data: Tree, init: Any, inputs: Any) -> tuple[Any, Any]:
    def over(recipe: _Recipe, constants: Any, table: Any, carry: Any) -> tuple[Any, Any]:
        return jax.lax.scan(lambda carry, step: f(carry, recipe.item(data, constants, *step)), carry, table)

    (constants, full), *rest = inputs
    if rest and recipes[0] == recipes[1]:  # a padded last batch is like the others
        full, rest = jax.tree.map(lambda *parts: jnp.concatenate(parts), full, rest[0][1]), []
    carry, ys = over(recipes[0], constants, full, init)
    if not rest:
        return carry, ys
    carry, y = over(recipes[1], *rest[0], carry)  # type: ignore[call-arg]
    for usual, short in zip(jax.tree.leaves(ys), jax.tree.leaves(y)):
        if usual.shape[1:] != short.shape[1:]:
            raise ValueError(
                f"The last batch has only {rest[0][1][0].size} rows, so f's output changes shape from "
                f"{usual.shape[1:]} to {short.shape[1:]} and cannot be stacked. {REMEDY}"
            )
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), ys, y)


def _compiled_scan(f: Callable[..., Any], recipes: tuple[_Recipe, ...]) -> Any:
    """It lasts as long as `f` does, as `jax.jit`'s own programs do. `f` need not be hashable."""
    try:
        alive = weakref.ref(f)
    except TypeError:
        return jax.jit(functools.partial(_scan, f, recipes))
    if id(f) not in _scans:
        weakref.finalize(f, _scans.pop, id(f), None).atexit = False
    scans = _scans.setdefault(id(f), {})
    if recipes not in scans:
        if len(scans) >= _MOST_SCANS:
            scans.clear()
        scans[recipes] = jax.jit(functools.partial(_scan, lambda *arguments: alive()(*arguments), recipes))  # type: ignore
    return scans[recipes]
