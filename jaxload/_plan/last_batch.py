"""What becomes of the rows that fill no whole batch."""

import math
from collections.abc import Callable
from typing import Literal

from jaxload._arrays import Array, namespace
from jaxload._plan.layout import Shape

type LastBatch = Literal["partial", "drop", "pad"]
type Uneven = Callable[[Shape], str | None]

REMEDY = 'Pass last_batch="pad" to keep them with a mask, or last_batch="drop".'


def check_last_batch(last_batch: str) -> None:
    if last_batch not in ("partial", "drop", "pad"):
        raise ValueError(f'last_batch must be "partial", "drop" or "pad", not {last_batch!r}.')


def count_batches(rows: Array, size: Array, last_batch: str) -> Array:
    return rows // size if last_batch == "drop" else -(-rows // size)


def last_shape(rows: int, shape: Shape, last_batch: str, uneven: Uneven) -> Shape | None:
    """The shape of the batch that takes what is left of `rows`, if one does."""
    left, outer = rows % math.prod(shape), math.prod(shape[:-1])
    if not left or last_batch != "partial":
        return shape if left and last_batch == "pad" else None
    shorter = (*shape[:-1], left // outer)
    if sharers := f"the {outer} rows of the batch shape {shape}" if left % outer else uneven(shorter):
        raise ValueError(
            f"{rows} rows in batches of {math.prod(shape)} leave {left} for the last batch, "
            f"which {sharers} cannot share evenly. {REMEDY}"
        )
    return shorter


def padded(places: Array, real: Array) -> tuple[Array, Array]:
    """Which of a batch's `real` rows fills each place, and the mask. Padding repeats the batch's own rows."""
    return places % namespace(places).maximum(real, 1), places < real


def nothing_left(rows: int, size: int) -> ValueError:
    return ValueError(
        f'last_batch="drop" leaves no batch of {size} from {rows} rows. Pass a smaller batch_size, or last_batch="pad".'
    )
