"""Compiled programs that last as long as the user's function in them, as `jax.jit`'s own do."""

import weakref
from collections.abc import Callable
from typing import Any

_MOST = 8
_alive: dict[int, "Programs"] = {}


class Programs:
    """Calls a function without keeping it alive, and holds what has been built on it."""

    def __init__(self, get: Callable[[], Any]) -> None:
        self._get = get
        self._built: dict[Any, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        return self._get()(*arguments)

    def built(self, build: Callable[..., Any], *settings: Any) -> Any:
        """`build(self, *settings)`, made once."""
        if (program := self._built.get((build, settings))) is None:
            if len(self._built) >= _MOST:
                self._built = {}
            program = self._built[build, settings] = build(self, *settings)
        return program


def programs(fn: Callable[..., Any]) -> Programs:
    """By identity, since a callable need not be hashable. The caller must hold `fn` while it uses the result."""
    if id(fn) not in _alive:
        try:
            weakref.finalize(fn, _forget, id(fn)).atexit = False
        except TypeError:
            return Programs(lambda: fn)
        _alive[id(fn)] = Programs(weakref.ref(fn))
    return _alive[id(fn)]


def _forget(identity: int) -> None:
    if gone := _alive.pop(identity, None):
        gone._built = {}  # they refer back to it
