"""One iterator's work, from its plan to items on devices."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from time import perf_counter
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.profiler import TraceAnnotation

from jaxload._arrays import Tree
from jaxload._engine.loader import BadRow, Job, Loader
from jaxload._engine.read_ahead import ReadAhead
from jaxload._engine.workers import Workers
from jaxload._place.placer import InFlight, Placer
from jaxload._place.settings import Settings
from jaxload._plan.layout import Layout, Shape
from jaxload._plan.plan import Plan
from jaxload._plan.requests import Asking, Request
from jaxload._source.spec import LeafSpec, empty_row
from jaxload._threads import Threads

Ready = tuple[list[Any], int, int]  # items, with the global rows and this process's bytes in each


class Executor:
    """Where one iterator's jobs run: inside `next`, on its threads, or from those in worker processes."""

    def __init__(self, loader: Loader, threads: Threads, workers: Workers | None) -> None:
        self.threads, self._workers = threads, workers
        self.run: Callable[[Job | None], Any] = workers.call if workers else functools.partial(loader, threads=threads)

    def close(self) -> None:
        if self._workers:
            self._workers.close()
        self.threads.close()


class _Done(NamedTuple):
    """A request's outcome: batches on their way, with their bad rows by batch; or an error in their place."""

    flight: InFlight | BaseException
    batches: int
    bad: list[tuple[int, BadRow]]


class Pipeline:
    """Reads ahead of the consumer, and hands it items in order.

    Attributes:
        errors: The bad rows of the items handed over so far, each once.
    """

    def __init__(
        self,
        plan: Plan,
        layout_of: Callable[[Shape], Layout],
        with_keys: bool,
        read_ahead: ReadAhead,
        executor: Executor,
        placer: Placer,
        settings: Settings,
        max_bad_rows: int,
    ) -> None:
        self.plan, self.settings, self._executor, self._placer = plan, settings, executor, placer
        self._asking = Asking(layout_of, with_keys, read_ahead.group, executor.threads)
        self._read_ahead, self._max_bad_rows = read_ahead, max_bad_rows
        self.errors: dict[tuple[int, str], BadRow] = {}

    def prepare(self, spec: Tree, every_kind: bool) -> None:
        """Trace the transforms now, and raise now if the batches do not fit them or the shardings.

        Without the rows' `spec` the executor is asked for it, and if no first row can be read, this waits for a batch.
        """
        try:
            spec = self._executor.run(None) if spec is None else spec
        except Exception:
            return
        for shape, width in list(self.plan.kinds())[: None if every_kind else 1]:
            self._placer.prepare(self._asking.layout_of(shape), _no_rows(spec, width))

    def spec(self) -> Tree:
        with self.settings():
            shape, width = next(iter(self.plan.kinds()), (self.plan.shape, None))
            return self._placer.spec(self._asking.layout_of(shape), _no_rows(self._executor.run(None), width))

    def ready(self) -> Generator[Ready, None, None]:
        read_ahead, settings, placer = self._read_ahead, self.settings, self._placer
        paced = (lambda group: sum([done.batches for done in group])) if read_ahead.paced else None
        work = self._executor.threads.ahead(self._work, self._planned(), read_ahead.depth, paced)
        with contextlib.closing(work), contextlib.closing(self._executor):
            while True:
                with TraceAnnotation("jaxload.wait"):
                    group = next(work, None)
                if group is None:
                    return
                for flight, count, bad in group:
                    if isinstance(flight, BaseException):
                        raise flight
                    if bad or flight.routing.in_turn:
                        yield from self._one_by_one(flight, count, bad)
                        continue
                    with settings(), TraceAnnotation("jaxload.place"):
                        items = list(placer.arrive(flight))
                    yield items, flight.rows, flight.bytes

    def _one_by_one(self, flight: InFlight, count: int, bad: list[tuple[int, BadRow]]) -> Iterator[Ready]:
        items = None
        for index in range(count):
            for row in (row for batch, row in bad if batch == index and row[:2] not in self.errors):
                if len(self.errors) == self._max_bad_rows:
                    row.cause.add_note(
                        f"That is one bad row more than max_bad_rows={self._max_bad_rows}: {row.origin}."
                    )
                    raise row.cause
                self.errors[row[:2]] = row
            with self.settings(), TraceAnnotation("jaxload.place"):
                item = next(items := items or self._placer.arrive(flight))
            yield [item], flight.rows, flight.bytes

    def _planned(self) -> Iterator[list[Request]]:
        with contextlib.closing(self.plan.groups(self._asking)) as groups:  # type: ignore[type-var]
            while True:
                with TraceAnnotation("jaxload.plan"):
                    group = next(groups, None)
                if group is None:
                    return
                yield group

    def _work(self, group: list[Request]) -> list[_Done]:
        start, outcomes = perf_counter(), list[_Done]()
        with TraceAnnotation("jaxload.read"):
            for request in group:
                outcomes += self._attempt(request)
                if isinstance(flight := outcomes[-1].flight, BaseException):
                    return outcomes
                size = flight.bytes
        self._read_ahead.measured(size, (perf_counter() - start) / sum([done.batches for done in outcomes]))
        return outcomes

    def _attempt(self, request: Request) -> list[_Done]:
        """An error belongs to one batch, however they were grouped, and those before it are still due."""
        count, rows, each = len(request.rows), request.rows, request.layout.slots.size
        try:
            keys = None if request.keys is None else request.keys.reshape(-1, 2)
            batch, bad = self._executor.run(Job(rows.ravel(), keys, each, request.width, request.epoch))
            good = np.isin(np.arange(rows.size), list(bad), invert=True) if bad else None
            return [
                _Done(self._placer.send(request, batch, good), count, [(at // each, row) for at, row in bad.items()])
            ]
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) or self._executor.threads.closed:
                raise
            if count == 1 or isinstance(error, ChildProcessError):
                error.add_note(f"Raised while jaxload was loading step {request.step}.")
                return [_Done(error, 1, [])]
        outcomes: list[_Done] = []
        for index in range(count):
            outcomes += self._attempt(request.part(index, index + 1))
            if isinstance(outcomes[-1].flight, BaseException):
                break
        return outcomes


def _no_rows(spec: Tree, width: int | None) -> Tree:
    def nothing(leaf: LeafSpec) -> np.ndarray:
        if leaf.ragged and width is not None:
            return np.zeros((0, width, *leaf._inner), empty_row(leaf).dtype)
        return np.zeros(0, object) if leaf.ragged else np.zeros((0, *leaf.shape), leaf.dtype)

    return jax.tree.map(nothing, spec)
