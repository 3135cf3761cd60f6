"""Which pieces share a row: bin packing on the histogram of their lengths."""

import bisect
from collections import Counter
from collections.abc import Iterator

import numpy as np

from jaxload._arrays import counts_within, offsets

_TRIES = 256  # lengths to try when looking for two that fill a row exactly


def pack_lengths(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices into `lengths`, row after row, and where each row starts among them. Lengths are 1 to `capacity`."""
    distinct, counts = np.unique(lengths, return_counts=True)
    by_length = np.argsort(lengths.astype(np.min_scalar_type(capacity)), kind="stable")
    unused = dict(zip(distinct.tolist(), offsets(counts).tolist()))
    # Each place in a pattern takes the next `repeats` pieces of its length.
    firsts, widths, heights = [], [], []
    for pattern, repeats in _patterns(dict(zip(distinct.tolist(), counts.tolist())), capacity):
        for length in pattern:
            firsts.append(unused[length])
            unused[length] += repeats
        widths.append(len(pattern))
        heights.append(repeats)
    width, height = np.array(widths, np.int64), np.array(heights, np.int64)
    in_row = np.repeat(width, height)
    place = np.repeat(np.repeat(offsets(width)[:-1], height), in_row) + counts_within(in_row)
    return by_length[np.array(firsts, np.int64)[place] + np.repeat(counts_within(height), in_row)], offsets(in_row)


def _patterns(left: dict[int, int], capacity: int) -> Iterator[tuple[list[int], int]]:
    """Fill a row, longest piece first, and repeat it while its pieces last. The work follows distinct lengths."""
    stock = sorted(left)

    def use(length: int, count: int) -> None:
        left[length] -= count
        if not left[length]:
            del left[length], stock[bisect.bisect_left(stock, length)]

    while stock:
        pattern: list[int] = []
        room = capacity
        while fits := bisect.bisect_right(stock, room):
            length = stock[fits - 1]
            if pattern and length < room:
                length = _finishing(stock, left, fits, room) or length
            pattern.append(length)
            room -= length
            use(length, 1)
        needs = Counter(pattern)
        more = min(left.get(length, 0) // count for length, count in needs.items())
        for length, count in needs.items() if more else ():
            use(length, more * count)
        yield pattern, more + 1


def _finishing(stock: list[int], left: dict[int, int], fits: int, room: int) -> int | None:
    """A length that fills `room` exactly with one other. Even pairs come first, to save the short pieces."""
    half = bisect.bisect_left(stock, (room + 1) // 2)
    for length in stock[half : min(fits, half + _TRIES)]:
        if left.get(room - length, 0) > (2 * length == room):
            return length
    return None
