"""Plans that cut an order into batches, position after position."""

import abc
import bisect
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxload._arrays import Array, namespace
from jaxload._order.locality import share_bounds
from jaxload._order.run import Run
from jaxload._plan.last_batch import Uneven, check_last_batch, count_batches, last_shape, nothing_left, padded
from jaxload._plan.layout import Shape
from jaxload._plan.plan import OneEpoch, Place, Plan
from jaxload._plan.requests import Asking, Request, in_groups

ENDLESS = 2**63


class Stretch(NamedTuple):
    """Consecutive steps whose batches have one shape. The first begins at position `row`."""

    start: int
    stop: int
    shape: Shape
    row: int
    size: int  # of a full batch

    def part(self, start: int, stop: int) -> "Stretch":
        return Stretch(start, min(stop, self.stop), self.shape, self.row + (start - self.start) * self.size, self.size)


class _Positions(Plan):
    """Each lane of the order fills an equal slice of every batch."""

    stretches: list[Stretch]
    first_step: Any = 0  # the number in the run of the stretches' step 0

    def __init__(self, run: Run, shapes: Iterable[Shape]) -> None:
        self.run, self.lanes, self.locality = run, run.order.lanes, run.order.locality
        self.fixed_lanes = run.order.fixed_lanes
        for size in map(math.prod, shapes):
            if size % self.lanes:
                raise ValueError(f"{run.order} cannot share a batch of {size} evenly. Pass a multiple of its shards.")

    @abc.abstractmethod
    def locate(self, stretch: Stretch, slots: Array) -> tuple[Array, Array, Array]:
        """Epochs, positions and a mask (or None), for `slots` at each step of `stretch`."""

    def signature(self, place: Place) -> Any:
        return self.run.signature(place[0] * self.run.length + place[1])

    def kinds(self) -> Iterable[tuple[Shape, int | None]]:
        return dict.fromkeys([(self.shape, None), *((stretch.shape, None) for stretch in self.stretches)])

    def groups(self, asking: Asking) -> Iterator[list[Request]]:
        return in_groups(self._requests(asking), asking.group)

    def _requests(self, asking: Asking) -> Iterator[Request]:
        span, longest = self.run.spans()
        for stretch in self.stretches:
            layout, step = asking.layout_of(stretch.shape), stretch.start
            while step < stretch.stop:
                part = stretch.part(step, step + max(1, span // layout.slots.size))
                epochs, positions, mask = self.locate(part, layout.slots)
                keys = self.run.example_keys(epochs, positions) if asking.with_keys else None
                epoch = epochs if isinstance(epochs, int) else int(epochs.flat[0])
                steps = range(self.first_step + step, self.first_step + part.stop)
                yield Request(steps, layout, self.run.rows(epochs, positions), mask, keys, None, epoch)
                step, span = part.stop, min(4 * span, longest)

    def _rows_of(self, stretch: Stretch, step: int) -> np.ndarray:
        slots = np.arange(math.prod(stretch.shape)).reshape(stretch.shape)
        return np.array(self.run.rows(*self.locate(stretch.part(step, step + 1), slots)[:2])[0], np.int64)

    def lane_lengths(self, lane: Array) -> Array:
        if self.run.length % self.lanes == 0:
            return self.run.length // self.lanes
        return namespace(lane).asarray(np.diff(share_bounds(self.run.length, self.lanes)))[lane]

    def position(self, lane: Array, within: Array) -> Array:
        return within if self.lanes == 1 else within * self.lanes + lane

    def _taken(self, stretch: Stretch, slots: Array) -> tuple[Array, Array]:
        """Each slot's lane, and how many rows that lane has given before it."""
        first, each = stretch.row // self.lanes, stretch.size // self.lanes
        starts = namespace(slots).arange(first, first + (stretch.stop - stretch.start) * each, each)
        lane, index = (
            divmod(slots[None], math.prod(stretch.shape) // self.lanes) if self.lanes > 1 else (0, slots[None])
        )
        return lane, starts.reshape(-1, *[1] * slots.ndim) + index


class EpochPlan(_Positions, OneEpoch):
    """The steps of one epoch. Without `resume`, all of them, and then the epoch may be traced."""

    def __init__(self, run: Run, shape: Shape, epoch: Array, last_batch: str, uneven: Uneven, resume: Any = None):
        check_last_batch(last_batch)
        Plan.__init__(self, run.key, shape)
        _Positions.__init__(self, run, [shape])
        self.epoch, self.padded, self._last_batch, self._uneven = epoch, last_batch == "pad", last_batch, uneven
        self.steps = count_batches(run.length, self.size, last_batch)
        if run.length and not self.steps:
            raise nothing_left(run.length, self.size)
        self._cut(0)  # so that a last batch that cannot be made is refused in every epoch alike
        if resume is not None:
            self.first_step = epoch * self.steps
            if done := int(min(self.rows_done(resume), run.length)):
                self._cut(done if done == run.length else done - done % self.lanes)

    def _cut(self, done: int) -> None:
        """Batches begin at the very next row, whatever size they had before."""
        rows, start = self.run.length - done, done // self.size
        full = Stretch(start, start + rows // self.size, self.shape, done, self.size)
        uneven = (lambda _: f"{self.lanes} shards") if rows % self.size % self.lanes else self._uneven
        self.stretches, self.begin = [full], (self.epoch, done)
        self.length, self.rows_left = full.stop - start, rows // self.size * self.size
        if shape := last_shape(rows, self.shape, self._last_batch, uneven):
            self.stretches.append(Stretch(full.stop, full.stop + 1, shape, done + self.rows_left, self.size))
            self.length, self.rows_left = self.length + 1, self.rows_left + math.prod(shape)

    def locate(self, stretch: Stretch, slots: Array) -> tuple[Array, Array, Array]:
        lane, within = self._taken(stretch, slots)
        xp, mask = namespace(slots), None
        if self.padded and stretch.start == self.stretches[0].stop < stretch.stop:
            lengths, start = self.lane_lengths(lane), stretch.row // self.lanes
            within, mask = padded(within - start, lengths - start)
            within = xp.minimum(start + within, lengths - 1)  # a lane that has run out repeats its last row
        elif self.padded:
            mask = xp.ones(within.shape, bool)
        return self.epoch, self.position(lane, within), mask

    def rows_at(self, step: int) -> np.ndarray:
        epoch, step = divmod(step, self.steps)
        mine = [stretch for stretch in self.stretches if epoch == self.epoch and stretch.start <= step < stretch.stop]
        if mine:
            return self._rows_of(mine[0], step)
        return EpochPlan(self.run, self.shape, epoch, self._last_batch, self._uneven).rows_at(epoch * self.steps + step)


class StepPlan(_Positions):
    """Epoch after epoch in full batches, which have `shapes[step]` from each such step on."""

    def __init__(self, run: Run, shapes: dict[int, Shape], steps: int | None = None, resume: Any = 0) -> None:
        _Positions.__init__(self, run, shapes.values())
        if not run.length:
            raise ValueError("The data has no rows, so it cannot fill a batch. Check its path or filter.")
        self._phases, row = list[Stretch](), 0
        for (start, shape), stop in zip(shapes.items(), [*list(shapes)[1:], ENDLESS]):
            self._phases.append(Stretch(start, stop, shape, row, math.prod(shape)))
            row += (stop - start) * math.prod(shape)
        Plan.__init__(self, run.key, self._phases[0].shape)
        self.begin = self.resumed(resume)
        if (row := self.begin[0] * run.length + self.begin[1]) >= 2**62:
            raise ValueError(f"resume={resume} lies beyond row 2**62 of the run. Check it.")
        phase = self._phases[bisect.bisect_right(self._phases, row, key=lambda phase: phase.row) - 1]
        start, late = divmod(row - phase.row, phase.size)  # a cursor from another batch size is late by a few rows
        start, stop = phase.start + start, ENDLESS if steps is None else steps
        Plan.__init__(self, run.key, phase.shape)
        self.length = None if steps is None else max(0, stop - start)
        later = (each.part(max(start, each.start), ENDLESS) for each in self._phases if each.stop > start)
        self._onward = [each._replace(row=each.row + late) for each in later]
        self.stretches = [each.part(each.start, stop) for each in self._onward if each.start < stop]

    def _phase_of(self, step: int, phases: list[Stretch]) -> Stretch:
        return phases[bisect.bisect_right(phases, step, key=lambda phase: phase.start) - 1]

    def place_of(self, step: int) -> Place:
        return divmod(self._phase_of(step, self._phases).part(step, step).row, self.run.length)

    def place_after(self, rows: int, finished: bool) -> Place:
        return divmod(self.begin[0] * self.run.length + self.begin[1] + rows, self.run.length)

    def locate(self, stretch: Stretch, slots: Array) -> tuple[Array, Array, Array]:
        lane, taken = self._taken(stretch, slots)
        lengths = self.lane_lengths(lane)
        epochs = taken // lengths  # NumPy vectorises // but not divmod
        return epochs, self.position(lane, taken - epochs * lengths), None

    def rows_at(self, step: int) -> np.ndarray:
        return self._rows_of(
            self._phase_of(step, self._onward if step >= self._onward[0].start else self._phases), step
        )
