"""Shuffles that keep reads close together."""

import dataclasses
from typing import Any

import numpy as np

from jaxload._arrays import Array, Tree, namespace
from jaxload._checks import checked_int
from jaxload._order.hashing import PERMUTE_WORDS, permute
from jaxload._order.keys import Key, Stream
from jaxload._order.orders import Order


def share_bounds(n: int, count: int) -> np.ndarray:
    """Where each of `count` near-equal shares of n things starts, then n."""
    index = np.arange(count + 1)
    return index * (n // count) + index * (n % count) // count


def _in_lanes(xp: Any, positions: Array, n: int, lanes: int) -> tuple[Array, Array, Array, Array]:
    """Each position's lane and place in it, and where that lane's share of n starts and how long it is."""
    bounds = xp.asarray(share_bounds(n, lanes), dtype=positions.dtype)
    within = positions // lanes
    lane = positions - within * lanes
    return lane, within, bounds[lane], bounds[lane + 1] - bounds[lane] if n % lanes else n // lanes


@dataclasses.dataclass(frozen=True)
class LocalShuffle(Order):
    """Fill slice s of every batch from the s-th share of the data, shuffled within itself.

    For data on each host's own disk, or spread over devices with no traffic between them.

    Examples:
        >>> rows, _ = jaxload.epoch_indices(key, 8, 4, epoch=0, shuffle=jaxload.LocalShuffle(2))
        >>> (rows // 4).tolist()
        [[0, 0, 1, 1], [0, 0, 1, 1]]
    """

    shards: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "shards", checked_int("LocalShuffle's shards", self.shards, 1))

    @property
    def lanes(self) -> int:
        return self.shards

    fixed_lanes = lanes

    def rows(self, prepared: Array, positions: Array, n: int) -> Array:
        lane, within, start, size = _in_lanes(namespace(prepared, positions), positions, n, self.shards)
        return start + permute(prepared, within, size, tweak=lane)


@dataclasses.dataclass(frozen=True)
class BlockShuffle(Order):
    """Take blocks of `size` rows in random order, and shuffle the rows of each `window` blocks together.

    For storage where random reads are slow. With `shards`, the blocks are dealt anew each epoch to that many shards,
    and slice s of every batch comes from shard s. A host that holds one slice then reads only its own blocks.

    Examples:
        >>> rows, _ = jaxload.epoch_indices(key, 1000, 20, epoch=0, shuffle=jaxload.BlockShuffle(10, 2))
        >>> len(set((rows[0] // 10).tolist()))
        2
    """

    size: int
    window: int
    shards: int = 1

    def __post_init__(self) -> None:
        for name in "size", "window", "shards":
            object.__setattr__(self, name, checked_int(f"BlockShuffle's {name}", getattr(self, name), 1))

    def __repr__(self) -> str:  # stored cursors depend on this
        return f"BlockShuffle(size={self.size}, window={self.window}{f', shards={self.shards}' * (self.shards > 1)})"

    @property
    def lanes(self) -> int:
        return self.shards

    @property
    def locality(self) -> tuple[int | None, int]:
        return self.size, self.size * self.window

    def prepare(self, key: Key, n: int) -> Tree:
        return key.words(Stream.BLOCKS, PERMUTE_WORDS), key.words(Stream.ROWS, PERMUTE_WORDS)

    def rows(self, prepared: Tree, positions: Array, n: int) -> Array:
        block_words, row_words = prepared
        xp = namespace(block_words, positions)
        size = min(self.size, n)
        whole_blocks, rest = divmod(n, size)
        blocks = whole_blocks + bool(rest)
        window = min(self.window, blocks)
        # The short last block, if any, goes to a random slot. `gap` is the rows that it lacks.
        gap = -rest % size
        short = (block_words[-1] >> 1).astype(positions.dtype) % blocks if rest else blocks
        if self.shards > 1:  # each shard takes a share of the rows of the shuffled blocks, and has windows of its own
            _, within, first, share = _in_lanes(xp, positions, n, self.shards)
            start = within // (window * size) * (window * size)
            rows_in_window = xp.minimum(window * size, share - start)
            spread = first + start + permute(row_words, within - start, rows_in_window, tweak=first + start)
            spread = xp.where(spread >= short * size + rest, spread + gap, spread)
        else:
            # Count as if the short block were whole: shuffle within a window, then look up the block in that slot.
            short_window = short // window
            short_window_end = xp.minimum((short_window + 1) * window, blocks) * size - gap
            spread = xp.where(positions >= short_window_end, positions + gap, positions)
            which = spread // (window * size)
            start = which * (window * size)
            lacking = xp.where(which == short_window, gap, 0)
            rows_in_window = xp.minimum(window * size, blocks * size - start) - lacking
            spread = start + permute(row_words, spread - start, rows_in_window, tweak=which)
            spread = xp.where(spread >= short * size + rest, spread + lacking, spread)
        slot = spread // size
        among_whole = xp.minimum(xp.where(slot > short, slot - 1, slot), whole_blocks - 1)
        block = xp.where(slot == short, whole_blocks, permute(block_words, among_whole, whole_blocks))
        return spread + (block - slot) * size
