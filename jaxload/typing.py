"""Names for the kinds of argument that jaxload takes, for your own annotations."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxload._order.locality import BlockShuffle, LocalShuffle
from jaxload._order.weighted import Weighted
from jaxload._plan.buckets import Buckets
from jaxload._plan.last_batch import LastBatch
from jaxload._storage.paths import Paths

__all__ = [
    "BatchSize",
    "BatchTransform",
    "Data",
    "HostTransform",
    "LastBatch",
    "Paths",
    "Resume",
    "Sampler",
    "Shard",
    "Sharding",
    "Shuffle",
    "Transform",
]

Data: TypeAlias = Any
"""A pytree whose leaves are arrays, ranges or sources of one length. No type can describe a pytree."""

BatchSize: TypeAlias = int | tuple[int, ...]
"""The rows in a global batch, or the batch's shape."""

Sampler: TypeAlias = Callable[[jax.Array, int], ArrayLike]
"""`f(epoch_key, n)`, which gives an epoch's row ids."""

Shuffle: TypeAlias = bool | Literal["indexed"] | LocalShuffle | BlockShuffle | Weighted | Buckets | Sampler
"""An order."""

Sharding: TypeAlias = jax.sharding.Sharding | jax.Device | Mapping[Any, Any] | Sequence[Any]  # type: ignore[valid-type]
"""A sharding, a device, or a pytree prefix of the data that holds them."""

Shard: TypeAlias = tuple[int, int]
"""`(index, count)`."""

Resume: TypeAlias = int | np.integer | Sequence[int] | Mapping[str, int] | np.ndarray | jax.Array
"""A count of steps, or a `Cursor` in any form that a checkpoint gives back."""

Transform: TypeAlias = Callable[[Any, Any], Any]
"""JAX code `f(key, example)`."""

HostTransform: TypeAlias = Callable[[Any, Any], Any]
"""Python code `f(rng, example)`."""

BatchTransform: TypeAlias = Callable[[Any, Any, jax.Array], Any]
"""JAX code `f(key, item, step)`."""
