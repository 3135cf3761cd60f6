"""JAX's thread-local settings, as they stood when the user called."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxload._checks import config, tracing

_NOTHING = contextlib.nullcontext()


def _no_mesh() -> Any:
    return None if jax.__version_info__ >= (0, 10) else jax.sharding.Mesh(np.empty((), object), ())


def _current() -> tuple[Any, ...]:
    guards = config.jax_transfer_guard_host_to_device, config.jax_transfer_guard_device_to_host
    no_mesh = jax.sharding.get_abstract_mesh().empty
    numbers = config.jax_enable_x64, config.jax_threefry_partitionable
    return *numbers, config.jax_default_device, config.jax_disable_jit, no_mesh, guards


class Settings:
    """The loader's own work runs under these on any thread, with no ambient mesh and no guard against transfers."""

    def __init__(self) -> None:
        self._wanted: tuple[Any, ...] = (*_current()[:4], True, (None, None))

    def __call__(self) -> contextlib.AbstractContextManager[None]:
        return _NOTHING if _current() == self._wanted else self._entered()

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        x64, partitionable, device, no_jit, *_ = self._wanted
        with (
            jax.enable_x64(x64),
            jax.default_device(device),
            jax.threefry_partitionable(partitionable),
            jax.disable_jit(no_jit),
            jax.set_mesh(_no_mesh()),
            jax.transfer_guard("allow"),
        ):
            yield


def apart_from_mesh[**P, R](fn: Callable[P, R]) -> Callable[P, R]:
    """Let an eager call of `fn` use any devices, even inside `jax.set_mesh`."""

    @functools.wraps(fn)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        settings = Settings()()
        with _NOTHING if settings is _NOTHING or tracing(args, kwargs) else settings:
            return fn(*args, **kwargs)

    return wrapped
