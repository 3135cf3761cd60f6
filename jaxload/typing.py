"""Names for the kinds of argument that jaxload takes, for your own annotations."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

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

type Data = Any
"""A pytree whose leaves are arrays, ranges or sources of one length. No type can describe a pytree."""

type BatchSize = int | tuple[int, ...]
"""The rows in a global batch, or the batch's shape."""

type Sampler = Callable[[jax.Array, int], ArrayLike]
"""`f(epoch_key, n)`, which gives an epoch's row ids."""

type Shuffle = bool | Literal["indexed"] | LocalShuffle | BlockShuffle | Weighted | Buckets | Sampler
"""An order."""

type Sharding = jax.sharding.Sharding | jax.Device | Mapping[Any, Any] | Sequence[Any]  # type: ignore[valid-type]
"""A sharding, a device, or a pytree prefix of the data that holds them."""

type Shard = tuple[int, int]
"""`(index, count)`."""

type Resume = int | np.integer | Sequence[int] | Mapping[str, int] | np.ndarray | jax.Array
"""A count of steps, or a `Cursor` in any form that a checkpoint gives back."""

type Transform = Callable[[Any, Any], Any]
"""JAX code `f(key, example)`."""

type HostTransform = Callable[[Any, Any], Any]
"""Python code `f(rng, example)`."""

type BatchTransform = Callable[[Any, Any, jax.Array], Any]
"""JAX code `f(key, item, step)`."""
