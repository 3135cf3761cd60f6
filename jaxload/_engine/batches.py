"""The iterator that the loaders return."""

import functools
from time import perf_counter
from typing import Any, NamedTuple, Self

import numpy as np

from jaxload._checks import checked_int, outside_any_trace
from jaxload._engine.loader import BadRow
from jaxload._engine.pipeline import Pipeline, Ready
from jaxload._plan.cursor import Cursor


class Stats(NamedTuple):
    """What a `Batches` has delivered, and for how long its consumer has waited in `next`."""

    batches: int
    bytes: int
    wait_seconds: float


class Batches:
    """An iterator of batches, and a context manager that closes it. `len` is the number that it yields in all.

    Examples:
        >>> with jaxload.epoch_iter(key, range(10), 4, epoch=0) as batches:
        ...     len(batches), batches.spec.shape, next(batches).shape, batches.stats.batches
        (3, (4,), (4,), 1)
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._ready, self._length = pipeline, pipeline.ready(), pipeline.plan.length
        self._items: Ready = []
        self._rows = self._bytes = self._count = 0
        self._waited = 0.0
        self._closed = self._finished = False
        self._error: str | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._items:
            self._wait()
        item, rows, size = self._items.pop()
        self._count += 1
        self._rows += rows
        self._bytes += size
        return item

    def _wait(self) -> None:
        start = perf_counter()
        try:
            # `next` may be called inside `eval_shape`, but no tracer may stay here.
            with outside_any_trace(), self._pipeline.settings():
                ready = next(self._ready, None)
            if ready:
                self._items = ready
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

    def __repr__(self) -> str:
        total = "" if self._length is None else f" of {self._length}"
        return f"<Batches: {self._count}{total} delivered{', closed' * self._closed}, at {self.cursor}>"

    def close(self) -> None:
        """Stop reading ahead and free what was read. Dropping the last reference does the same."""
        self._items, self._closed = [], True
        self._ready.close()

    @property
    def cursor(self) -> Cursor:
        """Where the run goes on after the batches delivered so far. Pass it as `resume`."""
        with self._pipeline.settings():
            return self._pipeline.plan.cursor(self._rows, self._finished)

    @functools.cached_property
    def spec(self) -> Any:
        """A full item, as `jax.ShapeDtypeStruct`s."""
        return self._pipeline.spec()

    @property
    def stats(self) -> Stats:
        """If `wait_seconds` is a large share of your loop's time, loading is the bottleneck."""
        return Stats(self._count, self._bytes, self._waited)

    @property
    def errors(self) -> list[BadRow]:
        """The bad rows that `max_bad_rows` has let pass in this process so far, each once."""
        return list(self._pipeline.errors.values())

    def rows_at(self, step: int) -> np.ndarray:
        """The row ids of the global batch at any step of the run, counted as `resume` counts. It reads no data.

        Examples:
            >>> jaxload.step_iter(None, range(5), 3, shuffle=False).rows_at(1)
            array([3, 4, 0])
        """
        with self._pipeline.settings():
            return self._pipeline.plan.rows_at(checked_int("step", step))
