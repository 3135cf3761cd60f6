"""Pure functions of orders and rows, for use eagerly or under `jit` and `vmap`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from numpy.typing import ArrayLike, DTypeLike

from jaxload._api.options import required_epoch
from jaxload._arrays import Array, Tree, leaf_name, namespace, row_ids, shares_host_memory
from jaxload._checks import checked_int, checked_int_or_traced, is_traced, tracing
from jaxload._order.keys import THREEFRY, Key
from jaxload._order.orders import Indexed, Order, Sorted, choose
from jaxload._order.run import Run
from jaxload._order.table import MOST_ROWS
from jaxload._place import transfer
from jaxload._place.gather import gatherer
from jaxload._place.placer import Placer
from jaxload._place.settings import apart_from_mesh
from jaxload._place.shardings import Target, Targets, as_sharding
from jaxload._place.transfer import default_device
from jaxload._plan import layout as layouts
from jaxload._plan.last_batch import REMEDY
from jaxload._plan.positions import EpochPlan
from jaxload._plan.requests import Request
from jaxload._plan.traced import check_traceable, epoch_table
from jaxload._source.data import apart_from_devices, as_reader
from jaxload._take import take_rows
from jaxload.typing import BatchSize, Data, LastBatch, Shard, Sharding, Shuffle


@apart_from_mesh
def permutation(
    key: jax.Array,
    n: int,
    *,
    epoch: int | jax.Array = 0,
    dtype: DTypeLike | None = None,
    device: Sharding | None = None,
) -> jax.Array:
    """The order of `n` rows in an epoch, as int32 or int64.

    Up to 2**20 rows it equals `jax.random.permutation(jax.random.fold_in(key, epoch), n)`; above, it is the
    `"indexed"` order.

    Examples:
        >>> expected = jax.random.permutation(jax.random.fold_in(key, 1), 5)
        >>> jaxload.permutation(key, 5, epoch=1).tolist() == expected.tolist()
        True
    """
    bits, epoch = Key.of(key), checked_int_or_traced("epoch", epoch)
    if is_traced(n):
        raise TypeError("n fixes the shape of the result, so it cannot be traced. Make it a static argument.")
    if not jax.export.is_symbolic_dim(n):
        n = checked_int("n", n)
    dtype = jax.dtypes.canonicalize_dtype(int) if dtype is None or dtype is int else np.dtype(dtype)
    if dtype not in (np.int32, np.int64):
        raise ValueError(f"dtype must be int32 or int64, not {dtype}.")
    if dtype != jax.dtypes.canonicalize_dtype(dtype) or (isinstance(n, int) and n > jnp.iinfo(dtype).max):
        raise ValueError(
            f"{dtype} cannot give a permutation of {n} here. int64, which holds more than 2**31 - 1 rows, needs "
            'jax.config.update("jax_enable_x64", True).'
        )
    target = None if device is None else as_sharding(device)
    where = default_device() if target is None else transfer.a_device(target)
    if isinstance(n, int) and n <= MOST_ROWS and _for_the_host(bits, epoch, where):
        return transfer.put(Run(bits, True, n).rows(epoch, np.arange(n)).astype(dtype), target)
    order = _permuter(target)(bits.at_epoch(epoch), n, dtype)
    return jax.device_put(order, target) if target and is_traced(order) else order


def _for_the_host(key: Key, epoch: Any, device: Any) -> bool:
    """Whether the host computes an order that is bound for `device`. Only threefry has the same bits on every kind."""
    return (shares_host_memory(device) or key.impl != THREEFRY) and not tracing(key.data, epoch)


@functools.lru_cache(maxsize=16)
def _permuter(target: Target) -> Any:
    def default_order(key: Key, n: Any, dtype: Any) -> jax.Array:
        def of(order: Order) -> jax.Array:
            return order.rows(order.prepare(key, n), jnp.arange(n, dtype=dtype), n).astype(dtype)

        if not isinstance(n, int):
            return jax.lax.cond(jnp.asarray(n) > MOST_ROWS, lambda: of(Indexed()), lambda: of(Sorted()))
        return of(choose(True, n)) if n else jnp.zeros(0, dtype)

    return jax.jit(default_order, static_argnums=(1, 2), out_shardings=target)


@apart_from_mesh
def shuffle[T](key: jax.Array, data: T, *, epoch: int | jax.Array = 0) -> T:
    """Put every array of `data` in `permutation`'s order along its first axis. NumPy stays NumPy, and 0-D as it is.

    Examples:
        >>> x, y = jaxload.shuffle(key, (np.arange(4), np.arange(4) * 10))
        >>> (y == x * 10).all().item()
        True
    """
    Key.of(key), checked_int_or_traced("epoch", epoch)
    leaves, structure = jax.tree.flatten(data)
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
            raise TypeError(f"shuffle takes arrays, but {leaf_name(structure, index)} is {leaf!r:.80}. Use np.asarray.")
    lengths = {index: leaf.shape[0] for index, leaf in enumerate(leaves) if leaf.ndim}
    if not lengths and isinstance(data, list) and data:
        raise TypeError("shuffle takes arrays, and a list is a pytree of them, not rows. Use np.asarray.")
    if not lengths:
        return data
    if len(set(lengths.values())) > 1:
        found = {leaf_name(structure, index): length for index, length in lengths.items()}
        raise ValueError(f"Every leaf needs the same number of rows, but they have {found}. Cut them to one length.")
    rows = permutation(key, next(iter(lengths.values())), epoch=epoch)

    def reordered(index: int, leaf: Array) -> Array:
        if not leaf.ndim:
            return leaf
        if isinstance(leaf, jax.Array):
            sharding = jax.typeof(leaf).sharding if is_traced(leaf) else leaf.sharding
            keep = isinstance(sharding, NamedSharding) and (any(sharding.spec) or not is_traced(leaf))
            return gatherer(sharding if keep else None)(leaf, rows)
        if is_traced(rows):
            raise needs_device(leaf_name(structure, index), leaf)
        return take_rows(leaf, np.asarray(rows)) if type(leaf) is np.ndarray else leaf[np.asarray(rows)]

    return structure.unflatten([reordered(index, leaf) for index, leaf in enumerate(leaves)])


@apart_from_mesh
def epoch_indices(
    key: jax.Array | None,
    n: int,
    batch_size: BatchSize,
    *,
    epoch: int | jax.Array | None = None,
    shuffle: Shuffle = True,
    last_batch: LastBatch = "pad",
    shard: Shard | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The row ids of each batch of an epoch, and a mask of the real ones, both of shape `(steps, *batch shape)`.

    Examples:
        >>> rows, mask = jaxload.epoch_indices(None, 5, 3, shuffle=False)
        >>> rows.tolist(), mask.tolist()
        ([[0, 1, 2], [3, 4, 3]], [[True, True, True], [True, True, False]])
    """
    shape = layouts.batch_shape(batch_size)
    layout = layouts.layout(shape, layouts.parse_shard(shard), ())
    plan = epoch_plan(key, checked_int("n", n), shape, epoch, shuffle, last_batch, lambda _: None)
    if plan.stretches[-1].shape != shape:
        raise ValueError(f"{n} rows in batches of {plan.size} leave a shorter last one, which fits no table. {REMEDY}")
    tables = [epoch_table(plan, stretch, layout.slots, with_keys=False) for stretch in plan.stretches]
    xp = namespace(*jax.tree.leaves(tables))
    rows = xp.concatenate([rows for rows, _, _ in tables])
    mask = xp.concatenate([mask for _, mask, _ in tables]) if plan.padded else xp.ones(rows.shape, bool)
    return jnp.asarray(rows, int), jnp.asarray(mask)


def epoch_plan(key: Any, n: int, shape: Any, epoch: Any, shuffle: Any, last_batch: str, uneven: Any) -> EpochPlan:
    """An epoch whose row ids are bound for a device."""
    check_traceable(n)
    key, epoch = None if key is None else Key.of(key), checked_int_or_traced("epoch", required_epoch(key, epoch))
    on_device = key is not None and not _for_the_host(key, epoch, default_device())
    return EpochPlan(Run(key, shuffle, n, epoch, on_device), shape, epoch, last_batch, uneven)


@apart_from_mesh
def gather(data: Data, rows: ArrayLike, *, sharding: Sharding | None = None) -> Any:
    """The given rows of every leaf, on devices. `rows` may have any shape.

    Examples:
        >>> jaxload.gather({"x": np.array([10, 20, 30])}, [2, 0])
        {'x': Array([30, 10], dtype=int32)}
    """
    source = as_reader(data)
    unseen = is_traced(rows) or (isinstance(rows, jax.Array) and not rows.is_fully_addressable)
    ids: Any = jnp.asarray(rows) if unseen else row_ids("rows", rows, len(source))
    if ids.dtype.kind not in "iu":
        raise TypeError(f"rows must be integer row ids, not {ids.dtype}.")
    targets, (on_host, resident) = Targets(sharding, ids.ndim), apart_from_devices(source)
    if unseen or (resident is not None and tracing(resident)):
        check_resident(data)
        leaves, structure = jax.tree.flatten(data)
        each = zip(leaves, targets.of_leaves(data))
        return structure.unflatten(gatherer(target, trusted=not unseen)(leaf, ids) for leaf, target in each)
    layout = layouts.layout(ids.shape, (0, 1), targets.of_batch_axes) if ids.ndim else layouts.ONE_ROW
    request, placer = Request([0], layout, ids.ravel()[layout.slots][None]), Placer(targets, resident)
    return next(placer.arrive(placer.send(request, on_host.take(request.rows.ravel()))))


def check_resident(data: Tree) -> None:
    leaves, structure = jax.tree.flatten(data)
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, jax.Array):
            raise needs_device(leaf_name(structure, index), leaf)


def needs_device(name: str, leaf: Any) -> TypeError:
    return TypeError(
        f"Traced row ids can gather only from a jax.Array, but {name} is a {type(leaf).__name__}. "
        "Pass jax.device_put(data), or jax.device_put(source[:]) for a source; or use epoch_iter outside jit."
    )
