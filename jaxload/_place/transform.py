"""A user's function of one example, compiled for batches."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxload._arrays import Array, Tree
from jaxload._place.shardings import Target, constrain


class Function:
    """A callable as a cache key. It need not be hashable, and two that compare equal may still differ."""

    def __init__(self, name: str, fn: Any) -> None:
        if not callable(fn):
            raise TypeError(f"{name} must be a function, not {fn!r:.80}.")
        self.call = fn
        self._identity = (id(fn.__self__), id(fn.__func__)) if inspect.ismethod(fn) else id(fn)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and self._identity == other._identity


@functools.lru_cache(maxsize=16)
def _on_example(transform: Function) -> Callable[[Array, Tree], Tree]:
    @jax.jit  # so that batches of every shape share one trace of the user's code
    def on_example(bits: Array, example: Tree) -> Tree:
        # With other kinds of key, vmapped randomness depends on the rest of the batch.
        return transform.call(None if bits is None else jax.random.wrap_key_data(bits, impl="threefry2x32"), example)

    return on_example


def apply(transform: Function, target: Target, rank: int, bits: Array, batch: Tree) -> Tree:
    """Transform each example of a traced batch."""
    mapped = _on_example(transform)
    for _ in range(rank):
        mapped = jax.vmap(mapped)
    if not isinstance(target, NamedSharding):
        return mapped(bits, batch)
    # Each device sees plain arrays, so any JAX code works on any mesh and nothing is exchanged.
    each_device = jax.shard_map(mapped, mesh=target.mesh, in_specs=target.spec, out_specs=target.spec, check_vma=False)
    return each_device(*jax.tree.map(lambda leaf: constrain(leaf, target), (bits, batch)))


@functools.lru_cache(maxsize=16)
def compiled(transform: Function, target: Target, rank: int) -> Any:
    return jax.jit(functools.partial(apply, transform, target, rank), out_shardings=target)


def generators(bits: np.ndarray | None, count: int) -> list[Any]:
    """A NumPy generator for each example's key."""
    if bits is None:
        return [None] * count
    np.random.bit_generator.ISeedSequence.register(_Seed)  # here, because importing `np.random` takes a while
    seeds = bits.reshape(-1, 2).view("<u8") * np.array([1, 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9], np.uint64)
    return [np.random.Generator(np.random.SFC64(seed)) for seed in map(_Seed, seeds)]  # type: ignore[arg-type]


class _Seed(NamedTuple):
    """Words that are random already. NumPy's `SeedSequence` would take longer to hash them than most transforms."""

    words: np.ndarray

    def generate_state(self, count: int, dtype: Any = None) -> np.ndarray:
        return self.words
