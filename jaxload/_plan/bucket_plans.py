"""Plans that walk the order, and give out a bucket's batch when it fills."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxload._arrays import NO_ROWS, counts_within, groups, offsets, spans
from jaxload._order.run import Run
from jaxload._plan.buckets import Buckets
from jaxload._plan.cursor import parse_resume
from jaxload._plan.last_batch import Uneven, check_last_batch, count_batches, last_shape, nothing_left, padded
from jaxload._plan.layout import Layout, Shape
from jaxload._plan.plan import OneEpoch, Place, Plan
from jaxload._plan.requests import Asking, Request, alike_together, in_groups


class _Sorted(NamedTuple):
    """An epoch's positions and their rows, bucket by bucket."""

    positions: np.ndarray
    rows: np.ndarray


def _sorted(run: Run, buckets: Buckets, epoch: int) -> _Sorted:
    rows = np.concatenate([NO_ROWS, *(run.rows(epoch, span) for span in spans(run.n, 2**16))])
    positions = np.argsort(buckets._of_row[rows], kind="stable")
    return _Sorted(positions, rows[positions])


class _Bucketed(Plan):
    """What both plans know of the buckets."""

    def __init__(self, run: Run, shape: Shape, buckets: Buckets) -> None:
        super().__init__(run.key, shape)
        self.run, self.buckets, self.extremes = run, buckets, buckets._extremes
        self._shapes, self._firsts = buckets._shapes(shape, run.n), offsets(buckets._counts)[:-1]
        self._sizes = np.array(list(map(math.prod, self._shapes)))
        self.locality = run.order.locality

    def _usual_kinds(self) -> Iterable[tuple[Shape, int | None]]:
        return itertools.compress(zip(self._shapes, self.buckets.boundaries), self.buckets._counts)


def _every_slot(shape: Shape) -> Layout:
    return Layout(math.prod(shape), shape, (), np.arange(math.prod(shape)).reshape(shape))


class BucketEpoch(_Bucketed, OneEpoch):
    """One epoch. What is left over in each bucket comes last."""

    def __init__(
        self, run: Run, shape: Shape, epoch: int, last_batch: str, uneven: Uneven, resume: Any, buckets: Buckets
    ):
        check_last_batch(last_batch)
        super().__init__(run, shape, buckets)
        self.epoch, self.padded, self._last_batch, self._uneven = epoch, last_batch == "pad", last_batch, uneven
        rows = buckets._counts
        batches = count_batches(rows, self._sizes, last_batch)
        if run.n and not batches.any():
            raise nothing_left(int(rows.max()), int(self._sizes[rows.argmax()]))
        self._last_shapes = [
            last_shape(count, each, last_batch, uneven) for count, each in zip(rows.tolist(), self._shapes)
        ]
        bucket = np.repeat(np.arange(len(rows)), batches)
        size = self._sizes[bucket]
        before = counts_within(batches) * size
        starts, counts = self._firsts[bucket] + before, np.minimum(rows[bucket] - before, size)
        self._by_bucket, self._short = np.column_stack([bucket, starts, counts]), counts < size
        self._rows_in, self.steps = size if self.padded else counts, len(bucket)
        done, total = self.rows_done(resume), int(self._rows_in.sum())
        # A resumed loop asks for every epoch before its own, and those need no order.
        self._start = self.steps if done >= total else int(self._delivered.searchsorted(done, "right")) - 1
        self.begin, self.length = (
            (epoch, total if done >= total else self.rows_before(self._start)),
            self.steps - self._start,
        )
        self.rows_left = total - self.begin[1]

    @functools.cached_property
    def _sorted(self) -> _Sorted:
        return _sorted(self.run, self.buckets, self.epoch)

    @functools.cached_property
    def _turns(self) -> np.ndarray:
        """For each step, its row of `_by_bucket`."""
        bucket, starts, counts = self._by_bucket.T
        return np.argsort(np.where(self._short, self.run.n + bucket, self._sorted.positions[starts + counts - 1]))

    @functools.cached_property
    def _delivered(self) -> np.ndarray:
        return offsets(self._rows_in[self._turns])

    def rows_before(self, step: int) -> int:
        """How many rows come before a step differs between epochs, so `resume` stands for it only in its own."""
        return int(self._delivered[step])

    def place_of(self, step: int) -> Place:
        epoch, within = divmod(step, self.steps) if self.steps else (0, 0)
        alike = epoch == self.epoch or self.buckets.tokens is None or not within
        return super().place_of(step) if alike else self._at(epoch).place_of(step)

    def resumed(self, resume: Any) -> Place:
        """Of a step in another epoch only that epoch matters here, and its rows would take a sort."""
        if isinstance(step := parse_resume(resume), int) and self.steps and step // self.steps != self.epoch:
            self._given = step
            return step // self.steps, 0
        return super().resumed(resume)

    def _at(self, epoch: int) -> "BucketEpoch":
        return BucketEpoch(self.run, self.shape, epoch, self._last_batch, self._uneven, 0, self.buckets)

    def signature(self, place: Place) -> Any:
        return self.buckets._signature(self.run.signature(0), self.shape, self.padded)

    def kinds(self) -> Iterable[tuple[Shape, int | None]]:
        widths, coming = self.buckets.boundaries, [self._batch(self._start)[0]] if self.length else []
        lasts = ((shape, width) for shape, width in zip(self._last_shapes, widths) if shape)
        return dict.fromkeys([*((self._shapes[b], widths[b]) for b in coming), *self._usual_kinds(), *lasts])

    def groups(self, asking: Asking) -> Iterator[list[Request]]:
        key = asking.with_keys and self.key and self.key.at_epoch(self.epoch)
        requests = (self._request(step, asking.layout_of, key) for step in range(self._start, self.steps))
        yield from map(alike_together, in_groups(requests, asking.group))

    def _batch(self, step: int) -> list[int]:
        """Its bucket, where it starts among the sorted rows, and how many it has."""
        return self._by_bucket[self._turns[step]].tolist()

    def _request(self, step: int, layout_of: Any, key: Any) -> Request:
        bucket, start, count = self._batch(step)
        short = count < self._sizes[bucket]
        layout = layout_of(self._last_shapes[bucket] if short else self._shapes[bucket])
        places, mask = padded(layout.slots[None], count) if self.padded else (layout.slots[None], None)
        keys = key.examples(self._sorted.positions[start:][places]) if key else None
        rows, width = self._sorted.rows[start:][places], self.buckets.boundaries[bucket]
        return Request([self.epoch * self.steps + step], layout, rows, mask, keys, width, self.epoch)

    def rows_at(self, step: int) -> np.ndarray:
        epoch, within = divmod(step, self.steps)
        return (self if epoch == self.epoch else self._at(epoch))._request(within, _every_slot, None).rows[0]


class BucketSteps(_Bucketed):
    """Epoch after epoch in full batches. What is left over in a bucket begins its first batch of the next epoch.

    A batch counts in the epoch in which it fills. An example's key follows from its epoch and its row.
    """

    def __init__(self, run: Run, shapes: dict[int, Shape], steps: int | None, resume: Any, buckets: Buckets) -> None:
        if len(shapes) > 1 or not run.n:
            raise ValueError("Buckets need some rows, and one batch_size for the whole run. Pass no schedule.")
        super().__init__(run, shapes[0], buckets)
        self._pairs = list(zip(buckets._counts.tolist(), self._sizes.tolist()))
        self._sorted = functools.lru_cache(maxsize=2)(functools.partial(_sorted, run, buckets))
        self._stored = functools.cache(lambda: np.argsort(buckets._of_row, kind="stable"))
        self.begin = self.resumed(resume)
        ends = np.cumsum(self._sizes[self._filling_in(self.begin[0])[0]])
        self._start = self._before(self.begin[0])[0] + int(ends.searchsorted(self.begin[1], "right"))
        self.length = None if steps is None else max(0, steps - self._start)

    def _before(self, epoch: int) -> tuple[int, int]:
        """The batches that fill before an epoch, and their rows."""
        done = [(epoch * rows // size, size) for rows, size in self._pairs]
        return sum(count for count, _ in done), sum(count * size for count, size in done)

    def _epoch_of(self, count: int, unit: int) -> tuple[int, int]:
        """The epoch with the batch that comes after `count` batches (`unit` 0) or rows (1), and how far into it."""
        beyond = range(min(2**62, (count + len(self._pairs) + 1) * int(self._sizes.max()) + 2))
        epoch = bisect.bisect_right(beyond, count, key=lambda epoch: self._before(epoch)[unit]) - 1
        return epoch, count - self._before(epoch)[unit]

    def _filling_in(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The batches that fill in an epoch, in turn: each one's bucket, and where it starts among its rows."""
        carried = np.array([epoch * rows % size for rows, size in self._pairs])
        batches = (carried + self.buckets._counts) // self._sizes
        bucket = np.repeat(np.arange(len(batches)), batches)
        starts = counts_within(batches) * self._sizes[bucket] - carried[bucket]
        turn = np.argsort(self._sorted(epoch).positions[self._firsts[bucket] + starts + self._sizes[bucket] - 1])
        return bucket[turn], starts[turn]

    def place_of(self, step: int) -> Place:
        epoch, within = self._epoch_of(step, 0)
        return epoch, int(self._sizes[self._filling_in(epoch)[0][:within]].sum())

    def place_after(self, rows: int, finished: bool) -> Place:
        return self._epoch_of(self._before(self.begin[0])[1] + self.begin[1] + rows, 1)

    def signature(self, place: Place) -> Any:
        return self.buckets._signature(self.run.signature(0), self.shape, "steps")

    def kinds(self) -> Iterable[tuple[Shape, int | None]]:
        first = next(self._requests(self._start, _every_slot, False))
        return dict.fromkeys([(first.layout.shape, first.width), *self._usual_kinds()])

    def groups(self, asking: Asking) -> Iterator[list[Request]]:
        requests = self._requests(self._start, asking.layout_of, asking.with_keys)
        yield from map(alike_together, in_groups(itertools.islice(requests, self.length), asking.group))

    def _requests(self, step: int, layout_of: Any, with_keys: bool) -> Iterator[Request]:
        while True:
            epoch, within = self._epoch_of(step, 0)
            for bucket, start in zip(*(each[within:].tolist() for each in self._filling_in(epoch))):
                layout, first, count = layout_of(self._shapes[bucket]), self._firsts[bucket], self._pairs[bucket][0]
                places, epochs = start + layout.slots[None], epoch
                if start >= 0:
                    rows = self._sorted(epoch).rows[first + places]
                else:  # it began in an earlier epoch. Of one that it spans, it holds every row, so order is no matter
                    back, places = np.divmod(places, count)
                    rows, epochs = np.empty_like(places), epoch + back
                    for ago, mine in groups(back.ravel()):
                        table = self._stored() if start <= ago * count < 0 else self._sorted(epoch + ago).rows
                        rows.flat[mine] = table[first + places.flat[mine]]
                keys = self.run.example_keys(epochs, rows) if with_keys else None
                yield Request([step], layout, rows, None, keys, self.buckets.boundaries[bucket], epoch)
                step += 1

    def rows_at(self, step: int) -> np.ndarray:
        return next(self._requests(step, _every_slot, False)).rows[0]
