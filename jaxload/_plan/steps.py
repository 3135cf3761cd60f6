"""Cutting an order into batches."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxload._arrays import Array, namespace
from jaxload._order.locality import share_bounds
from jaxload._order.run import Run
from jaxload._plan.layout import Shape

REMEDY = 'Pass last_batch="pad" to keep them with a mask, or last_batch="drop".'

Uneven = Callable[[Shape], str | None]


class Stretch(NamedTuple):
    """Consecutive steps whose batches have one shape."""

    start: int
    stop: int
    shape: Shape
    width: int | None = None  # what ragged leaves are padded to


def check_last_batch(last_batch: Any) -> None:
    if last_batch not in ("partial", "drop", "pad"):
        raise ValueError(f'last_batch must be "partial", "drop" or "pad", not {last_batch!r}.')


def partial_shape(shape: Shape, rows: int, left: int, uneven: Uneven) -> Shape:
    """The shape of a last batch that holds the `left` of `rows` that fill no whole one."""
    outer = math.prod(shape[:-1])
    shorter = (*shape[:-1], left // outer)
    if sharers := f"the {outer} rows of the batch shape {shape}" if left % outer else uneven(shorter):
        raise ValueError(
            f"{rows} rows in batches of {math.prod(shape)} leave {left} for the last batch, "
            f"which {sharers} cannot share evenly. {REMEDY}"
        )
    return shorter


def nothing_left(rows: int, size: int) -> ValueError:
    return ValueError(
        f'last_batch="drop" leaves no batch of {size} from {rows} rows. Pass a smaller batch_size, or last_batch="pad".'
    )


class Plan:
    """The steps of a run. Each lane of the order fills an equal slice of every batch."""

    steps: int | None = None
    padded = False

    def __init__(self, run: Run, shape: Shape) -> None:
        self.run, self.shape, self.size, self.lanes = run, shape, math.prod(shape), run.order.lanes
        if self.size % self.lanes:
            raise ValueError(f"{run.order} cannot share a batch of {self.size} evenly. Pass a multiple of its shards.")

    def check_endless(self) -> int:
        """The positions in an epoch."""
        if not self.run.length:
            raise ValueError("The data has no rows, so it cannot fill a batch. Check its path or filter.")
        return self.run.length

    def stretches(self) -> Iterator[Stretch]:
        yield Stretch(0, 2**63, self.shape)

    def locate(self, stretch: Stretch, slots: Array) -> tuple[Array, Array, Array]:
        """Epochs, positions and a mask (or None), for `slots` at each step of `stretch`."""
        lane, taken = self._taken(stretch, slots)
        lengths = self.lane_lengths(lane)
        epochs = taken // lengths  # NumPy vectorises // but not divmod
        return epochs, self.position(lane, taken - epochs * lengths), None

    def signature(self, epoch: int, rows: int) -> Any:
        return self.run.signature(epoch * self.run.length + rows)

    def lane_lengths(self, lane: Array) -> Array:
        if self.run.length % self.lanes == 0:
            return self.run.length // self.lanes
        return namespace(lane).asarray(np.diff(share_bounds(self.run.length, self.lanes)))[lane]

    def position(self, lane: Array, within: Array) -> Array:
        return within if self.lanes == 1 else within * self.lanes + lane

    def _taken(self, stretch: Stretch, slots: Array) -> tuple[Array, Array]:
        """Each slot's lane, and how many rows that lane has given before it."""
        steps = namespace(slots).arange(stretch.start, stretch.stop).reshape(-1, *[1] * slots.ndim)
        lane, index = divmod(slots[None], math.prod(stretch.shape) // self.lanes)
        return lane, steps * (self.size // self.lanes) + index


class EpochPlan(Plan):
    """The steps of one epoch."""

    steps: int

    def __init__(self, run: Run, shape: Shape, epoch: Array, last_batch: str, uneven: Uneven) -> None:
        super().__init__(run, shape)
        check_last_batch(last_batch)
        self.epoch, self.padded = epoch, last_batch == "pad"
        self._cut(last_batch, uneven)

    def _cut(self, last_batch: str, uneven: Uneven) -> None:
        self.full, left = divmod(self.run.length, self.size)
        self.steps, self.last_shape = self.full + (left > 0 and last_batch != "drop"), self.shape
        if left and not self.steps:
            raise nothing_left(left, self.size)
        if left and last_batch == "partial":
            sharers = (lambda _: f"{self.lanes} shards") if left % self.lanes else uneven
            self.last_shape = partial_shape(self.shape, self.run.length, left, sharers)

    def stretches(self) -> Iterator[Stretch]:
        yield Stretch(0, self.full, self.shape)
        if self.steps > self.full:
            yield Stretch(self.full, self.steps, self.last_shape)

    def locate(self, stretch: Stretch, slots: Array) -> tuple[Array, Array, Array]:
        lane, within = self._taken(stretch, slots)
        xp, mask = namespace(slots), None
        if self.padded and stretch.stop > self.full:
            # Padding repeats the batch's own rows, so it needs no row from another step or lane.
            lengths, start = self.lane_lengths(lane), self.full * self.size // self.lanes
            mask = within < lengths
            within = xp.minimum(start + (within - start) % xp.maximum(lengths - start, 1), lengths - 1)
        elif self.padded:
            mask = xp.ones(within.shape, bool)
        return self.epoch, self.position(lane, within), mask

    def rows_before(self, step: int) -> int:
        return step * self.size

    def step_at(self, rows: int) -> int:
        return self.steps if rows >= self.run.length else rows // self.size
