"""One iterator's work, from its plan to items on devices."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.profiler import TraceAnnotation

from jaxload._arrays import Tree
from jaxload._engine.loader import BadRow, Job, Loader
from jaxload._engine.read_ahead import ReadAhead
from jaxload._hints import Cost
from jaxload._place.placer import InFlight, Placer
from jaxload._place.settings import Settings
from jaxload._plan.layout import Layout, Shape
from jaxload._plan.plan import Plan
from jaxload._plan.requests import Asking, Request
from jaxload._source.spec import LeafSpec, empty_row
from jaxload._threads import Threads
from jaxload._workers.pool import Workers

Ready = list[tuple[Any, int, int]]  # items, the next one last, each with its global rows and this process's bytes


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
    """A request's outcome: batches on their way, with their bad rows by step; or an error in their place."""

    steps: Sequence[int]
    flight: Any
    bad: list[tuple[int, BadRow]]
    error: BaseException | None = None
    inputs: Sequence[Cost] = ()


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
        """The consumer calls `next` on this inside the `settings`."""
        depth, pace = self._read_ahead.depth, self._read_ahead.pace
        work = self._executor.threads.ahead(self._work, self._planned(), depth, pace, _batches)
        with contextlib.closing(work), contextlib.closing(self._executor):
            while True:
                with TraceAnnotation("jaxload.wait"):
                    group = next(work, None)
                if group is None:
                    return
                if any([done.error is not None or done.bad or done.flight.routing.in_turn for done in group]):
                    yield from self._one_by_one(group)
                    continue
                arriving = [self._arriving(done.flight) for done in group]
                items = arriving[0] if len(group) == 1 else (next(arriving[index]) for _, index in _turns(group))
                at_once = min([done.flight.routing.at_once for done in group])
                for _ in range(0, _batches(group), at_once):
                    with TraceAnnotation("jaxload.place"):
                        ready = list(itertools.islice(items, at_once))
                    ready.reverse()
                    yield ready

    def _arriving(self, flight: InFlight) -> Iterator[tuple[Any, int, int]]:
        return zip(self._placer.arrive(flight), itertools.repeat(flight.rows), itertools.repeat(flight.bytes))

    def _one_by_one(self, group: list[_Done]) -> Iterator[Ready]:
        arriving: dict[int, Iterator[Any]] = {}
        for step, index in _turns(group):
            _, flight, bad, error, _ = group[index]
            if error is not None:
                raise error
            for row in (row for its, row in bad if its == step and row[:2] not in self.errors):
                if len(self.errors) == (most := self._max_bad_rows):
                    row.cause.add_note(f"That is one bad row more than max_bad_rows={most}: {row.origin}.")
                    raise row.cause
                self.errors[row[:2]] = row
            with TraceAnnotation("jaxload.place"):
                if index not in arriving:
                    arriving[index] = self._arriving(flight)
                item = next(arriving[index])
            yield [item]

    def _planned(self) -> Iterator[tuple[list[Request], float]]:
        """Each group, and the seconds that it took. For a stream, that is most of the work."""
        with contextlib.closing(self.plan.groups(self._asking)) as groups:  # type: ignore[type-var]
            while True:
                start = perf_counter()
                with TraceAnnotation("jaxload.plan"):
                    group = next(groups, None)
                if group is None:
                    return
                yield group, perf_counter() - start

    def _work(self, planned: tuple[list[Request], float]) -> list[_Done]:
        group, start = planned[0], perf_counter() - planned[1]
        with TraceAnnotation("jaxload.read"):
            outcomes = [done for request in group for done in self._attempt(request)]
        if sizes := [done.flight.bytes - done.flight.routing.deferred for done in outcomes if done.error is None]:
            inputs = [cost for done in outcomes for cost in done.inputs]
            self._read_ahead.measured(max(sizes), _batches(group), perf_counter() - start, inputs)
        return outcomes

    def _attempt(self, request: Request) -> list[_Done]:
        """An error belongs to one batch, however they were grouped, and those before it are still due."""
        steps, rows, each = request.steps, request.rows, request.layout.slots.size
        try:
            keys = None if request.keys is None else request.keys.reshape(-1, 2)
            batch, bad, inputs = self._executor.run(Job(rows.ravel(), keys, each, request.width, request.epoch))
            good = np.isin(np.arange(rows.size), list(bad), invert=True) if bad else None
            by_step = [(steps[place // each], row) for place, row in bad.items()]
            return [_Done(steps, self._placer.send(request, batch, good), by_step, None, inputs)]
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) or self._executor.threads.closed:
                raise
            if len(steps) == 1 or isinstance(error, ChildProcessError):
                error.add_note(f"Raised while jaxload was loading step {steps[0]}.")
                return [_Done(steps[:1], None, [], error)]
        outcomes: list[_Done] = []
        for index in range(len(steps)):
            outcomes += self._attempt(request.part(index, index + 1))
            if outcomes[-1].error is not None:
                break
        return outcomes


def _turns(group: list[_Done]) -> list[tuple[int, int]]:
    """Each step of a group in order, and the index of the outcome that has it."""
    return sorted([(step, index) for index, done in enumerate(group) for step in done.steps])


def _batches(group: list[Any]) -> int:
    return sum([len(each.steps) for each in group])


def _no_rows(spec: Tree, width: int | None) -> Tree:
    def nothing(leaf: LeafSpec) -> np.ndarray:
        if leaf.ragged and width is not None:
            return np.zeros((0, width, *leaf._inner), empty_row(leaf).dtype)
        return np.zeros(0, object) if leaf.ragged else np.zeros((0, *leaf.shape), leaf.dtype)

    return jax.tree.map(nothing, spec)
