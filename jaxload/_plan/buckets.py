"""Batches of rows with similar lengths."""

import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxload._arrays import Array, counts_within, offsets
from jaxload._order.run import Run
from jaxload._plan.layout import Shape
from jaxload._plan.steps import EpochPlan, Stretch, Uneven, nothing_left, partial_shape


class Buckets:
    """Batch rows of similar length together, and pad ragged leaves with zeros to the bucket's boundary.

    A row belongs to the first boundary that is at least its length. For `epoch_iter` only.

    Examples:
        >>> texts = jaxload.from_rows([[1], [2, 2], [3, 3, 3], [4, 4, 4, 4]], ragged=True)
        >>> buckets = jaxload.Buckets([1, 2, 3, 4], boundaries=[2, 4])
        >>> sorted(batch.shape for batch in jaxload.epoch_iter(key, texts, 2, epoch=0, shuffle=buckets))
        [(2, 2), (2, 4)]
    """

    def __init__(self, lengths: Any, boundaries: Any) -> None:
        lengths, bounds = np.asarray(lengths), np.asarray(boundaries)
        if bounds.ndim != 1 or bounds.dtype.kind not in "iu" or bounds[0] < 1 or (bounds[1:] <= bounds[:-1]).any():
            raise ValueError(f"Buckets' boundaries must be positive, rising integers, not {boundaries!r}.")
        if lengths.ndim != 1 or (lengths.size and (lengths.dtype.kind not in "iu" or lengths.min() < 0)):
            raise ValueError(f"Buckets' lengths must be one integer of 0 or more for each row, not {lengths!r}.")
        if lengths.size and lengths.max() > bounds[-1]:
            raise ValueError(
                f"Row {lengths.argmax()} has length {lengths.max()}, beyond the last boundary, {bounds[-1]}. "
                "Add a larger boundary, or shorten the rows."
            )
        self.boundaries: list[int] = bounds.tolist()
        self._of_row = np.searchsorted(bounds, lengths).astype(np.min_scalar_type(len(bounds)))

    def __repr__(self) -> str:
        return f"Buckets(<{len(self._of_row)} lengths>, {self.boundaries})"


class BucketPlan(EpochPlan):
    """Walk the shuffled order, and give out a bucket's batch when it fills. What is left over comes last."""

    def __init__(self, run: Run, shape: Shape, epoch: int, last_batch: str, uneven: Uneven, buckets: Buckets) -> None:
        if len(buckets._of_row) != run.n:
            raise ValueError(f"Buckets has {len(buckets._of_row)} lengths for {run.n} rows. Give one for each row.")
        self.buckets = buckets
        super().__init__(run, shape, epoch, last_batch, uneven)

    def _cut(self, last_batch: str, uneven: Uneven) -> None:
        n, size = self.run.n, self.size
        spans = (np.arange(start, min(start + 2**16, n)) for start in range(0, max(n, 1), 2**16))
        at_position = np.concatenate([self.buckets._of_row[self.run.rows(self.epoch, span)] for span in spans])
        self._positions = np.argsort(at_position, kind="stable")  # bucket by bucket
        rows = np.bincount(at_position, minlength=len(self.buckets.boundaries))
        batches = rows // size if last_batch == "drop" else -(-rows // size)
        if n and not batches.any():
            raise nothing_left(int(rows.max()), size)
        self._shapes = {size: self.shape}
        for count in rows.tolist():
            if count % size and last_batch == "partial":
                self._shapes[count % size] = partial_shape(self.shape, count, count % size, uneven)

        bucket, before = np.repeat(np.arange(len(rows)), batches), counts_within(batches) * size
        starts, counts = offsets(rows)[bucket] + before, np.minimum(rows[bucket] - before, size)
        turn = np.argsort(np.where(counts < size, n + bucket, self._positions[starts + counts - 1]))
        self._bucket, self._starts, self._counts = bucket[turn], starts[turn], counts[turn]
        self._delivered = offsets(np.full(len(turn), size) if self.padded else self._counts)
        self.steps = len(turn)

    def stretches(self) -> Iterator[Stretch]:
        for step, (bucket, count) in enumerate(zip(self._bucket, self._counts)):
            yield Stretch(step, step + 1, self._shapes.get(count, self.shape), self.buckets.boundaries[bucket])

    def locate(self, stretch: Stretch, slots: Array) -> tuple[Array, Array, Array]:
        start, count = self._starts[stretch.start], self._counts[stretch.start]
        return self.epoch, self._positions[start + slots % count][None], (slots < count)[None] if self.padded else None

    def signature(self, epoch: int, rows: int) -> Any:
        # Which rows have been given out depends on the batch size.
        checksum = zlib.crc32(self.buckets._of_row.data)
        return super().signature(epoch, rows), self.buckets.boundaries, checksum, math.prod(self.shape), self.padded

    def rows_before(self, step: int) -> int:
        return int(self._delivered[step])

    def step_at(self, rows: int) -> int:
        return int(np.searchsorted(self._delivered, rows, side="right")) - 1
