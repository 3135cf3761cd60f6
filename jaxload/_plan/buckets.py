"""Batches of rows with similar lengths."""

import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxload._checks import checked_int
from jaxload._plan.layout import Shape


class Buckets:
    """Batch rows of similar length together, and pad ragged leaves with zeros to the bucket's boundary.

    A row belongs to the first boundary that is at least its length. With `tokens`, a batch has `tokens // boundary`
    rows, rounded down to a multiple of `batch_size`. Pass it as `shuffle` to `epoch_iter` or `step_iter`.

    Examples:
        >>> texts = jaxload.from_rows([[1], [2, 2], [3, 3, 3], [4, 4, 4, 4]], ragged=True)
        >>> buckets = jaxload.Buckets([1, 2, 3, 4], boundaries=[2, 4], tokens=4)
        >>> sorted(batch.shape for batch in jaxload.epoch_iter(key, texts, 1, epoch=0, shuffle=buckets))
        [(1, 4), (1, 4), (2, 2)]
    """

    def __init__(self, lengths: ArrayLike, boundaries: ArrayLike, tokens: int | None = None) -> None:
        sizes, bounds = np.asarray(lengths), np.asarray(boundaries)
        if bounds.ndim != 1 or bounds.dtype.kind not in "iu" or bounds[0] < 1 or (bounds[1:] <= bounds[:-1]).any():
            raise ValueError(f"Buckets' boundaries must be positive, rising integers, not {boundaries!r}.")
        if sizes.ndim != 1 or (sizes.size and (sizes.dtype.kind not in "iu" or sizes.min() < 0)):
            raise ValueError(f"Buckets' lengths must be one integer of 0 or more for each row, not {sizes!r}.")
        if sizes.size and sizes.max() > bounds[-1]:
            raise ValueError(
                f"Row {sizes.argmax()} has length {sizes.max()}, beyond the last boundary, {bounds[-1]}. "
                "Add a larger boundary, or shorten the rows."
            )
        self.boundaries: list[int] = bounds.tolist()
        self.tokens = None if tokens is None else checked_int("Buckets' tokens", tokens, 1)
        self._of_row = np.searchsorted(bounds, sizes).astype(np.min_scalar_type(len(bounds)))
        self._counts = np.bincount(self._of_row, minlength=len(bounds))
        self._extremes = {int(row): int(sizes[row]) for row in ((sizes.argmin(), sizes.argmax()) if sizes.size else ())}

    def _shapes(self, shape: Shape, n: int) -> list[Shape]:
        """Each bucket's batch shape, for n rows in batches of `shape`."""
        if len(self._of_row) != n:
            raise ValueError(f"Buckets has {len(self._of_row)} lengths for {n} rows. Give one for each row.")
        if self.tokens is not None and self.tokens < (needed := self.boundaries[-1] * math.prod(shape)):
            raise ValueError(
                f"tokens={self.tokens} cannot hold a batch of {math.prod(shape)} rows of {self.boundaries[-1]}. "
                f"Pass at least {needed}, or a smaller batch_size."
            )
        times = [1 if self.tokens is None else self.tokens // width // math.prod(shape) for width in self.boundaries]
        return [(*shape[:-1], shape[-1] * each) for each in times]

    def _signature(self, order: Any, shape: Shape, manner: Any) -> Any:
        """Which rows have been given out depends on the batch size."""
        budget = () if self.tokens is None else (self.tokens,)
        return order, self.boundaries, zlib.crc32(self._of_row.data), math.prod(shape), manner, *budget

    def __repr__(self) -> str:
        return f"Buckets(<{len(self._of_row)} lengths>, {self.boundaries}, tokens={self.tokens})"
