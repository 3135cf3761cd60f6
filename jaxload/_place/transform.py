"""A user's function of one example, compiled for batches."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxload._arrays import Array, Tree
from jaxload._order.keys import THREEFRY
from jaxload._place.programs import Programs
from jaxload._place.shardings import Target, constrain


def apply(transform: Programs, target: Target, rank: int, bits: Array, batch: Tree) -> Tree:
    """Transform each example of a traced batch."""
    mapped = transform.built(_on_example)
    for _ in range(rank):
        mapped = jax.vmap(mapped)
    if not isinstance(target, NamedSharding):
        return mapped(bits, batch)
    arguments, spec = jax.tree.map(lambda leaf: constrain(leaf, target), (bits, batch)), target.spec
    try:
        # Each device sees plain arrays, so code that indexes works on explicit axes too, and nothing is exchanged.
        return jax.shard_map(mapped, mesh=target.mesh, in_specs=spec, out_specs=spec, check_vma=False)(*arguments)
    except NotImplementedError:  # `shard_map` cannot yet close over an array on explicit axes
        return jax.tree.map(lambda leaf: constrain(leaf, target), mapped(*arguments))


def on_batch(transform: Programs, target: Target, rank: int) -> Any:
    return jax.jit(functools.partial(apply, transform, target, rank), out_shardings=target)


def _on_example(transform: Programs) -> Callable[[Array, Tree], Tree]:
    @jax.jit  # so that batches of every shape share one trace of the user's code
    def on_example(bits: Array, example: Tree) -> Tree:
        # With other kinds of key, vmapped randomness depends on the rest of the batch.
        return transform(None if bits is None else jax.random.wrap_key_data(bits, impl=THREEFRY), example)

    return on_example


def generators(bits: np.ndarray | None) -> Iterator[Any]:
    """A NumPy generator for each example's key."""
    if bits is None:
        return itertools.repeat(None)
    np.random.bit_generator.ISeedSequence.register(_Seed)  # here, because importing `np.random` takes a while
    words = bits.reshape(-1, 2).view("<u8") * np.array([1, 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9], np.uint64)
    return map(np.random.Generator, map(np.random.SFC64, map(_Seed, words)))  # type: ignore[arg-type]


class _Seed:
    """Words that are random already. NumPy's `SeedSequence` would take longer to hash them than most transforms."""

    def __init__(self, words: np.ndarray) -> None:
        self.words = words

    def generate_state(self, count: int, dtype: Any = None) -> np.ndarray:
        return self.words
