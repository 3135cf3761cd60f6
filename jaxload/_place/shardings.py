"""What a `sharding=` argument means for each leaf."""

import functools
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec, Sharding

from jaxload._arrays import Array, Tree

Target = Sharding | None  # None is wherever `jax.device_put` or the data's own devices put it


def as_sharding(where: Any) -> Sharding:
    if isinstance(where, jax.Device):
        make = getattr(jax.sharding, "make_single_device_sharding", None)  # from JAX 0.10
        return make(where) if make else jax.sharding.SingleDeviceSharding(where)
    if isinstance(where, NamedSharding) and not isinstance(where.mesh, jax.sharding.Mesh):
        raise TypeError(f"sharding needs a mesh of devices, not {where.mesh}. Pass the Mesh itself.")
    if isinstance(where, NamedSharding) or (isinstance(where, Sharding) and where.num_devices == 1):
        return where
    raise TypeError(
        f"sharding must be a NamedSharding, a Device or a pytree of them, not {where!r}. "
        'For example: jax.NamedSharding(mesh, jax.P("data")).'
    )


@functools.lru_cache(maxsize=1024)
def cut(target: Any, rank: int) -> Any:
    if isinstance(target, NamedSharding) and len(target.spec) > rank:
        return target.update(spec=PartitionSpec(*target.spec[:rank]))
    return target


@functools.lru_cache(maxsize=256)
def stacked(target: Target) -> Target:
    """`target` behind one more leading axis."""
    return target.update(spec=PartitionSpec(None, *target.spec)) if isinstance(target, NamedSharding) else target


def only(kind: AxisType, target: NamedSharding) -> NamedSharding:
    """`target` without its mesh axes of other kinds."""
    names = {name for name, its in zip(target.mesh.axis_names, target.mesh.axis_types) if its == kind}
    parts = (tuple(name for name in jax.tree.leaves(part) if name in names) or None for part in target.spec)
    return NamedSharding(target.mesh, PartitionSpec(*parts))


def constrain(array: Array, target: Target) -> Array:
    """Give a traced array a sharding, on explicit and automatic axes alike."""
    if not isinstance(target, NamedSharding):
        return array
    if target.mesh.explicit_axes:
        array = jax.device_put(array, only(AxisType.Explicit, target))
    if target.mesh.auto_axes:
        array = jax.lax.with_sharding_constraint(array, only(AxisType.Auto, target))
    return array


def unsharded(array: Array, target: Target) -> Array:
    """Have each device of `target` compute all of a traced array."""
    return jax.lax.with_sharding_constraint(array, cut(target, 0)) if isinstance(target, NamedSharding) else array


def for_each_leaf(prefix: Tree, tree: Tree) -> list[Any]:
    """The value that a pytree `prefix` has above each leaf of `tree`. None counts as a value."""
    values, structure = jax.tree.flatten(prefix, is_leaf=lambda node: node is None)
    return [value for value, part in zip(values, structure.flatten_up_to(tree)) for _ in jax.tree.leaves(part)]


class Targets:
    """Where each leaf of a batch goes. `rank` is the number of batch axes.

    With `uniform`, every leaf takes the first sharding's batch axes. Unless `as_data`, batches have some other
    structure than the one that `sharding` describes.
    """

    def __init__(self, sharding: Tree, rank: int, uniform: bool = False, as_data: bool = True) -> None:
        self._given, self.rank = jax.tree.map(as_sharding, sharding), rank
        cuts = tuple(dict.fromkeys(cut(each, rank) for each in jax.tree.leaves(self._given)))
        self.every: tuple[Sharding, ...] = cuts
        self.first: Target = cuts[0] if cuts else None
        self.of_batch_axes: tuple[Sharding, ...] = cuts[:1] if uniform else cuts
        self.spanning = next((each for each in cuts if not each.is_fully_addressable), None)
        self._uniform, self._as_data = uniform, as_data

    def of_leaves(self, batch: Tree) -> list[Target]:
        """`batch` has the leaves of the data, or of some rows of it."""
        leaves = jax.tree.leaves(batch)
        if self._given is None or not self._as_data:
            return [self.first] * len(leaves)
        try:
            each = for_each_leaf(self._given, batch)
        except ValueError:
            prefix = jax.tree.structure(self._given)
            raise ValueError(
                f"sharding has the structure {prefix}, which is no prefix of the data's, {jax.tree.structure(batch)}. "
                "Pass one sharding, or one for each part of the data."
            ) from None
        return [
            self.first if self._uniform else cut(target, self.rank + leaf.ndim - 1)
            for target, leaf in zip(each, leaves)
        ]
