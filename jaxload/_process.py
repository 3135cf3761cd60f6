"""State that belongs to one process, and that neither a pickle nor a fork carries along."""

import os
import weakref
from collections.abc import Callable
from typing import Any


class per_process[T]:
    """Like `functools.cached_property`, for what can be made again: maps, clients and decoded chunks.

    The value is kept beside its object, not in it, and goes when the object does. It must not refer to the object.
    """

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make
        self._values: weakref.WeakKeyDictionary[Any, T] = weakref.WeakKeyDictionary()
        os.register_at_fork(after_in_child=self._values.clear)

    def __get__(self, owner: Any, _: Any = None) -> T:
        if owner is None:
            return self  # type: ignore[return-value]
        try:
            return self._values[owner]
        except KeyError:
            return self._values.setdefault(owner, self._make(owner))


def process_wide[T](make: Callable[[], T]) -> Callable[[], T]:
    """A function that gives the one result of `make` in this process. A forked child makes its own."""
    made: dict[None, T] = {}
    os.register_at_fork(after_in_child=made.clear)
    return lambda: made[None] if made else made.setdefault(None, make())
