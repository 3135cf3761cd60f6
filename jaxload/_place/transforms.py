"""`transform` and `batch_transform`, on the batch's devices."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxload._arrays import Array, Tree
from jaxload._order.keys import THREEFRY, Key, Stream
from jaxload._place.shardings import Target, constrain, cut, only
from jaxload._place.tracing import Program, trace
from jaxload._place.transfer import put

_BITS = jax.ShapeDtypeStruct((2,), np.uint32)


class Stage(NamedTuple):
    """Both transforms, traced for batches of one kind. Either may be None. Equal stages compute the same."""

    on_example: Program | None
    on_item: Program | None
    target: Target
    shape: tuple[int, ...]

    def __call__(self, constants: Any, batch: Tree, mask: Array, keys: Array, step: Array) -> Tree:
        """A traced item. `step` is what `Transforms.step_argument` gives."""
        if self.on_example:
            batch = self._each(self.on_example, constants[0], keys, batch)
        item = batch if mask is None else (batch, constrain(mask, self.target))
        return self._whole(self.on_item, constants[1], item, step) if self.on_item else item

    def _each(self, program: Program, constants: list[Any], bits: Array, batch: Tree) -> Tree:
        mapped: Any = program
        for _ in self.shape:
            mapped = jax.vmap(mapped, (None, 0, 0))
        if not isinstance(target := self.target, NamedSharding):
            return mapped(constants, bits, batch)
        arguments = jax.tree.map(lambda leaf: constrain(leaf, target), (bits, batch))
        if program.on_a_mesh:  # `shard_map` cannot take code that was traced with an array on a mesh
            return jax.tree.map(lambda leaf: constrain(leaf, target), mapped(constants, *arguments))
        # Each device sees plain arrays, so code that indexes works on explicit axes too, and nothing is exchanged.
        specs: Any = {"in_specs": (PartitionSpec(), target.spec, target.spec), "out_specs": target.spec}
        return jax.shard_map(mapped, mesh=target.mesh, check_vma=False, **specs)(constants, *arguments)

    def _whole(self, program: Program, constants: list[Any], item: Tree, step: Array) -> Tree:
        if not isinstance(target := self.target, NamedSharding):
            return program(constants, step, item)
        wanted, run = self._item_shardings(program.result), program
        if target.mesh.explicit_axes and not program.on_a_mesh:  # let the compiler work out what mixing rows takes
            explicit = jax.tree.map(lambda sharding: only(AxisType.Explicit, sharding).spec, wanted)
            run = jax.sharding.auto_axes(program, axes=target.mesh.explicit_axes, out_sharding=explicit)
        with jax.sharding.use_abstract_mesh(target.mesh.abstract_mesh):
            return jax.tree.map(constrain, run(constants, step, item), wanted)

    def _item_shardings(self, result: Tree) -> Tree:
        """Leaves that begin with the batch's axes are sharded as the batch is. Others are on every device."""
        rank = len(self.shape)
        return jax.tree.map(lambda leaf: cut(self.target, rank * (leaf.shape[:rank] == self.shape)), result)

    @property
    def shardings(self) -> Any:
        return self._item_shardings(self.on_item.result) if self.on_item and self.target else self.target


@functools.lru_cache(maxsize=32)
def compiled(stage: Stage) -> Any:
    return jax.jit(stage.__call__, out_shardings=stage.shardings)


class Transforms:
    """A user's `transform` and `batch_transform`. They are traced once for each kind of batch."""

    def __init__(self, transform: Any, batch_transform: Any, key: Key | None, target: Target, traced: bool = False):
        self.transform, self.batch_transform, self._key, self._target = transform, batch_transform, key, target
        self._traced, self._examples = traced, dict[Any, tuple[Program, list[Any]]]()

    def stage(self, batch: Tree, shape: tuple[int, ...], masked: bool) -> tuple[Stage, Any]:
        """For a `batch` of `ShapeDtypeStruct`s whose batch axes are `shape`: the stage, and its constants."""
        on_example = on_item = None, []  # type: ignore[var-annotated]
        if self.transform is not None:
            example = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[len(shape) :], leaf.dtype), batch)
            if (kind := (*jax.tree.leaves(example),)) not in self._examples:
                self._examples[kind] = self._trace(self._on_example, self._key and _BITS, example)
            on_example = self._examples[kind]  # type: ignore[assignment]
            batch = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(shape + x.shape, x.dtype), self._examples[kind][0].result
            )
        if self.batch_transform is not None:
            batch = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), batch)
            item = (batch, jax.ShapeDtypeStruct(shape, bool)) if masked else batch
            on_item = self._trace(self._on_item, jax.ShapeDtypeStruct((3,), np.uint32), item)  # type: ignore[assignment]
        return Stage(on_example[0], on_item[0], self._target, shape), (on_example[1], on_item[1])

    def _trace(self, fn: Callable[..., Tree], *arguments: Tree) -> tuple[Program, list[Any]]:
        program, constants = trace(fn, *arguments)
        if program.result is None:
            raise ValueError("A transform returned None. Make it return the new example or batch.")
        return program, constants if self._traced else list(map(self._snapshot, constants))

    def _snapshot(self, constant: Any) -> jax.Array:
        """A copy beside the batches, since the user may change or donate the array after the call."""
        if not isinstance(constant, jax.Array):
            return put(np.array(constant), cut(self._target, 0))
        copy = jnp.copy(constant)
        return (
            copy
            if self._target is None or not jax.typeof(copy).sharding.mesh.empty
            else put(copy, cut(self._target, 0))
        )

    def _on_example(self, bits: Array, example: Tree) -> Tree:
        # With other kinds of key, vmapped randomness depends on the rest of the batch.
        return self.transform(None if bits is None else jax.random.wrap_key_data(bits, impl=THREEFRY), example)

    def _on_item(self, step: Array, item: Tree) -> Tree:
        key = self._key and jax.random.wrap_key_data(step[:2], impl=THREEFRY)
        return self.batch_transform(key, item, step[2].astype(int))

    def step_argument(self, steps: Array) -> Array:
        """For each step, three words: the bits of its key, and its number."""
        if self.batch_transform is None:
            return None
        xp = np if isinstance(steps, np.ndarray) and (self._key is None or self._key.on_host) else jnp
        if isinstance(steps, np.ndarray) and steps.max(initial=0) >= 2**31:
            raise ValueError(
                f"batch_transform's step is an int32, which cannot hold {steps.max()}. Check resume and epoch."
            )
        steps = xp.asarray(steps)
        bits = self._key.examples(steps, Stream.STEPS) if self._key else xp.zeros((len(steps), 2), np.uint32)
        return xp.concatenate([bits, steps.astype(np.uint32)[:, None]], axis=1)
