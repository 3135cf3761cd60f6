"""Keys, and the streams of randomness that are drawn from them."""

import contextlib
import dataclasses
import enum
import functools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxload._arrays import Array, namespace
from jaxload._checks import Tracer, config, outside_any_trace
from jaxload._order.hashing import HASH_WORDS, hash_pair, scramble, threefry

THREEFRY = "threefry2x32"
_latest: tuple[Any, Any] | None = None  # a weak reference to a typed key, and its bits


class Stream(enum.IntEnum):
    """What randomness is for. Streams of one key are unrelated to each other and to `jax.random`'s."""

    ROWS = 1
    BLOCKS = 2
    DRAWS = 3
    EXAMPLES = 4
    CHILDREN = 5
    SPLITS = 6
    STEPS = 7


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Key:
    """A key's bits. What is computed from them stays where they are: in NumPy on the host, or in JAX.

    With `which`, `data` has a column for each of several keys, and `which` says the one for each position.
    """

    data: Array
    impl: Any = dataclasses.field(metadata={"static": True})
    which: Array = None

    @classmethod
    def of(cls, key: Any) -> "Key":
        """Check a user's typed or legacy key."""
        if not isinstance(key, jax.Array | np.ndarray) or (key.ndim == 0 and not is_key(key)):
            seed = key if type(key) is int else "seed"
            raise TypeError(f"key must be a JAX key, not {key!r}. Make one with jax.random.key({seed}).")
        data: Array
        if is_key(key):
            data, impl = _key_data(key), jax.random.key_impl(key)
        else:
            data, impl = key, config.jax_default_prng_impl
        if data.dtype != np.uint32 or data.ndim != 1 or (data is key and data.shape != _legacy_shape(impl)):
            raise TypeError(
                f"key must be one JAX key, not an array of {key.dtype} with shape {key.shape}. "
                "Make one with jax.random.key(seed); for several keys, use jax.vmap."
            )
        return cls(_to_host(data), impl)

    @property
    def on_host(self) -> bool:
        return isinstance(self.data, np.ndarray)

    @property
    def in_numpy(self) -> bool:
        """Whether NumPy alone can fold epochs into it."""
        return self.on_host and self.impl == THREEFRY

    def typed(self) -> jax.Array:
        return jax.random.wrap_key_data(self.data, impl=self.impl)

    def at_epoch(self, epoch: Array, high: Array = None) -> "Key":
        """`fold_in(key, epoch)`, but for all 64 bits of an epoch. `high` gives the upper 32 where x64 is off."""
        if isinstance(epoch, int) and epoch < 2**32 and self.in_numpy:
            return Key(np.array(threefry(self.data.tolist(), 0, epoch), np.uint32), self.impl)  # with no dispatch
        if isinstance(epoch, int):
            epoch, high = np.uint32(epoch % 2**32), np.uint32(epoch >> 32)
        elif high is None and epoch.dtype.itemsize == 8:
            high = epoch >> 16 >> 16
        with on_cpu() if self.on_host else contextlib.nullcontext():
            data = _fold(self.data, epoch, high, self.impl)
        return Key(_to_host(data) if self.on_host else data, self.impl)

    def at_epochs(self, epochs: np.ndarray) -> "Key":
        """A key for each position, given its epoch. This key must be `in_numpy`."""
        distinct, which = np.unique(epochs, return_inverse=True)
        low, high = distinct.astype(np.uint32), (distinct >> 32).astype(np.uint32)
        data = np.stack(threefry(self.data.tolist(), np.zeros_like(low), low))
        return Key(np.where(high, threefry(data, 0, high), data) if high.any() else data, self.impl, which)

    def child(self, index: int) -> "Key":
        """An unrelated key for each index."""
        return Key(self.words(Stream.CHILDREN, len(self.data), index), self.impl)

    def words(self, stream: Stream, count: int, index: int = 0) -> Array:
        words = namespace(self.data).arange(count, dtype=np.uint32) + np.uint32(stream << 16)
        words = (scramble(words) ^ np.uint32(index)).reshape(count, *[1] * (self.data.ndim - 1))
        for place in range(len(self.data)):
            words = scramble(scramble(words) ^ self.data[place : place + 1])
        return words if self.which is None else words.take(self.which, 1)

    def examples(self, positions: Array, stream: Stream = Stream.EXAMPLES) -> Array:
        """The bits of a threefry key for each position."""
        pair = hash_pair(self.words(stream, HASH_WORDS), positions)
        return namespace(*pair).stack(pair, axis=-1)


def on_cpu() -> Any:
    """For what the host derives from a key: there it waits for no step, and `rbg` gives the same bits everywhere."""
    return jax.default_device("cpu" if "cpu" in (config.jax_platforms or "cpu") else config.jax_default_device)


def is_key(array: Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _key_data(key: Any) -> Array:
    """A loop passes one key to every call, and unwrapping it is a large part of a call's cost."""
    global _latest
    if isinstance(key, Tracer):
        return jax.random.key_data(key)
    if (latest := _latest) is None or latest[0]() is not key:
        with outside_any_trace():
            latest = _latest = weakref.ref(key), np.array(jax.random.key_data(key))
    return latest[1]


def _to_host(data: Array) -> Array:
    return data if isinstance(data, Tracer) else np.asarray(data)


@functools.cache
def _legacy_shape(impl: str) -> tuple[int, ...]:
    return jax.eval_shape(lambda: jax.random.PRNGKey(0, impl=impl)).shape


@functools.partial(jax.jit, static_argnums=3)
def _fold(data: Array, low: Array, high: Array, impl: Any) -> jax.Array:
    once = jax.random.fold_in(jax.random.wrap_key_data(data, impl=impl), low.astype(np.uint32))
    if high is None:
        return jax.random.key_data(once)
    twice = jax.random.fold_in(once, high.astype(np.uint32))
    return jnp.where(high == 0, jax.random.key_data(once), jax.random.key_data(twice))
