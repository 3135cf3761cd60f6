"""The iterator that the loaders return."""

import functools
from collections.abc import Callable, Generator
from time import perf_counter
from typing import Any, NamedTuple, Self

import jax

from jaxload._plan.cursor import Cursor


class Stats(NamedTuple):
    """What a `Batches` has delivered, and for how long its consumer has waited in `next`."""

    batches: int
    bytes: int
    wait_seconds: float


Ready = tuple[list[Any], int, int]  # items, with the global rows and this process's bytes in each


class Batches:
    """An iterator of batches, and a context manager that closes it. `len` is the number that it yields in all.

    Examples:
        >>> with jaxload.epoch_iter(key, range(10), 4, epoch=0) as batches:
        ...     len(batches), batches.spec.shape, next(batches).shape, batches.stats.batches
        (3, (4,), (4,), 1)
    """

    def __init__(
        self,
        lots: Generator[Ready, None, None],
        length: int | None,
        cursor: Callable[[int, bool], Cursor],
        spec: Callable[[], Any],
    ) -> None:
        """`cursor` is given the rows delivered, and whether the batches have run out."""
        self._lots, self._length, self._cursor, self._spec = lots, length, cursor, spec
        self._items: list[Any] = []  # the next one last
        self._rows_each = self._bytes_each = self._rows = self._bytes = self._count = 0
        self._waited = 0.0
        self._closed = self._finished = False
        self._error: str | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._items:
            self._wait()
        self._count += 1
        self._rows += self._rows_each
        self._bytes += self._bytes_each
        return self._items.pop()

    def _wait(self) -> None:
        start = perf_counter()
        try:
            with jax.core.eval_context():  # `next` may be called inside `eval_shape`, but no tracer may stay here
                ready = next(self._lots, None)
            if ready:
                self._items, self._rows_each, self._bytes_each = ready
                self._items.reverse()
                return
        except BaseException as error:
            self._error = repr(error)
            self.close()
            raise
        finally:
            self._waited += perf_counter() - start
        if self._error:  # a caller that caught it must not take this for the end of the epoch
            raise RuntimeError(f"These batches stopped at {self._error}. To go on, pass resume=batches.cursor.")
        self._finished = self._finished or not self._closed
        raise StopIteration

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("These batches have no known length. Pass num_steps to give them one.")
        return self._length

    def __bool__(self) -> bool:
        return self._length != 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop reading ahead and free what was read. Dropping the last reference does the same."""
        self._items, self._closed = [], True
        self._lots.close()

    @property
    def cursor(self) -> Cursor:
        """Where the run goes on after the batches delivered so far. Pass it as `resume`."""
        return self._cursor(self._rows, self._finished)

    @functools.cached_property
    def spec(self) -> Any:
        """A full item, as `jax.ShapeDtypeStruct`s."""
        return self._spec()

    @property
    def stats(self) -> Stats:
        """If `wait_seconds` is a large share of your loop's time, loading is the bottleneck."""
        return Stats(self._count, self._bytes, self._waited)
