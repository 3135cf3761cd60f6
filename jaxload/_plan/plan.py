"""The interface of a plan, and the arithmetic of resuming that all plans share."""

import abc
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxload._order.keys import Key
from jaxload._plan.cursor import Cursor, fingerprint, parse_resume
from jaxload._plan.layout import Shape
from jaxload._plan.requests import Asking, Request

Place = tuple[int, int]  # an epoch, and the rows delivered in it


class Plan(abc.ABC):
    """The steps that one iterator takes: which rows each has, and where the run stands after any of them.

    Attributes:
        length: How many steps, or None if that is unknown or endless.
        begin: Where they begin.
        padded: Whether items have a mask.
        lanes: Each of this many lanes of the order fills an equal slice of every batch.
        fixed_lanes: The same, if each lane also keeps to its own share of the data.
        locality: The `block` and `window` of a reader's `Hints`.
        extremes: If ragged leaves are padded, the shortest and the longest row.
    """

    length: int | None
    begin: Place
    padded = False
    lanes = fixed_lanes = 1
    locality: tuple[int | None, int] = (None, 0)
    extremes: dict[int, int] | None = None

    def __init__(self, key: Key | None, shape: Shape) -> None:
        self.key, self.shape, self.size = key, shape, math.prod(shape)

    @abc.abstractmethod
    def place_of(self, step: int) -> Place:
        """Where the run stands before a step, counted from the start of epoch 0."""

    @abc.abstractmethod
    def place_after(self, rows: int, finished: bool) -> Place:
        """Where it stands once this iterator has delivered `rows`, and has been found `finished` or not."""

    @abc.abstractmethod
    def signature(self, place: Place) -> Any:
        """Plain values that, with the key, decide the rows before `place`. Stored cursors depend on their repr."""

    @abc.abstractmethod
    def groups(self, asking: Asking) -> Iterator[list[Request]]:
        """The steps, as many at a time as `asking.group()` says."""

    @abc.abstractmethod
    def rows_at(self, step: int) -> np.ndarray:
        """The global row ids of any step of the run."""

    def kinds(self) -> Iterable[tuple[Shape, int | None]]:
        """The shapes and widths of the batches, as far as they are known. The first is that of `Batches.spec`."""
        return [(self.shape, None)]

    def fits(self, cursor: Cursor) -> bool:
        return cursor.fingerprint in (0, fingerprint(self.key, self.signature(cursor[:2])))

    def resumed(self, resume: Any) -> Place:
        """Check a `resume=` argument, and give the place that it stands for. A constructor calls this once."""
        self._given = parse_resume(resume)
        if not isinstance(self._given, Cursor):
            return self.place_of(self._given)
        if self._given.fingerprint and not self.fits(self._given):
            raise ValueError(
                f"{self._given} comes from a run with another key, data length or order. For Buckets and "
                "streams, the batch size and num_steps may be part of the order. "
                "Resume with the settings that made it, or leave resume out to start again."
            )
        return self._given[:2]

    def cursor(self, rows: int, finished: bool) -> Cursor:
        if self.length != 0:
            place = self.place_after(rows, finished)
        elif isinstance(self._given, Cursor):  # an epoch that is over already leaves the run where it was
            return self._given
        else:
            place = self.place_of(self._given)
        return Cursor(*place, fingerprint(self.key, self.signature(place)))


class OneEpoch(Plan):
    """A plan for one epoch of a run whose epochs have `steps` each."""

    steps: int
    epoch: Any
    rows_left: int

    def rows_before(self, step: int) -> int:
        return step * self.size

    def place_of(self, step: int) -> Place:
        epoch, step = divmod(step, self.steps) if self.steps else (0, 0)
        return epoch, self.rows_before(step)

    def rows_done(self, resume: Any) -> float:
        """How many rows of this epoch `resume` leaves out: infinitely many, if it stands in a later one."""
        epoch, rows = self.resumed(resume)
        return 0 if epoch < self.epoch else rows if epoch == self.epoch else math.inf

    def place_after(self, rows: int, finished: bool) -> Place:
        return (self.epoch + 1, 0) if rows >= self.rows_left else (self.epoch, self.begin[1] + rows)
