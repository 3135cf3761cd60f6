"""Which pieces share a row. Stored cursors depend on the result."""

import bisect
from collections import Counter
from collections.abc import Iterator

import numpy as np

from jaxload._arrays import counts_within, offsets
from jaxload._order.buffer import random_order
from jaxload._order.keys import Key

_LOT = 2**11  # pairs that are packed together
_ROWS_TO_SPARE = 64
_TRIES = 256  # lengths to try when looking for two that fill a row exactly

Packing = tuple[np.ndarray, np.ndarray]  # the pieces, row after row, and where each row starts among them


def pack_sizes(sizes: np.ndarray, room: np.ndarray, key: Key | None) -> Packing:
    """Pack pieces that have a size in each of a row's tracks. None is empty, and each fits in `room`."""
    if key is None:
        return _pack_lengths(sizes[:, 0], room.item()) if len(room) == 1 else _pack_pairs(sizes, room)
    # Pieces of one size swap places. Where there are rows to spare, packing two random halves apart changes the rest.
    halves = (sizes.sum(axis=0) / room).max(initial=0) >= _ROWS_TO_SPARE
    lots = np.array_split(random_order(key.child(0), len(sizes)), 1 + int(halves))
    packings = [pack_sizes(sizes[lot], room, None) for lot in lots]
    pieces = np.concatenate([lot[order] for lot, (order, _) in zip(lots, packings)])
    counts = np.concatenate([np.diff(bounds) for _, bounds in packings])
    rows = random_order(key.child(1), len(counts))
    return pieces[np.repeat(offsets(counts)[rows], counts[rows]) + counts_within(counts[rows])], offsets(counts[rows])


def _pack_pairs(sizes: np.ndarray, room: np.ndarray) -> Packing:
    """Each piece, largest first, goes to the row that it fits best. Many lots are packed so side by side."""
    scale = 2**12 / room  # so that the tracks weigh alike
    by_size = np.argsort(-np.ceil(sizes * scale).astype(np.int64).max(axis=1, initial=0), kind="stable")
    lots = -(-len(sizes) // _LOT) or 1
    left = np.empty((len(room), lots, _LOT), np.int32)  # the room left, by track, lot and row
    left[...] = room[:, None, None]
    row_of, rows = np.empty(len(sizes), np.int64), 1
    for start in range(0, len(sizes), lots):
        pieces = by_size[start : start + lots]
        lot, wanted = np.arange(len(pieces)), sizes[pieces].T.astype(np.int32)
        after = left[:, : len(pieces), :rows] - wanted[:, :, None]
        # A row's tracks should fill up alike, so what counts is the most room that any has left.
        waste = (after * np.ceil(scale).astype(np.int32)[:, None, None]).view(np.uint32).max(axis=0)
        best = waste.argmin(axis=1)
        left[:, lot, best] -= wanted
        row_of[pieces], rows = best * lots + lot, min(_LOT, max(rows, int(best.max()) + 2))
    counts = np.bincount(row_of)
    return by_size[np.argsort(row_of[by_size], kind="stable")], offsets(counts[counts > 0])


def _pack_lengths(lengths: np.ndarray, capacity: int) -> Packing:
    """Bin packing on the histogram of the lengths."""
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
