"""Shuffles that keep reads close together."""

import dataclasses

import numpy as np

from jaxload._arrays import Array, Tree, namespace
from jaxload._checks import whole
from jaxload._order.hashing import PERMUTE_WORDS, permute
from jaxload._order.keys import Key, Stream
from jaxload._order.orders import Order


def share_bounds(n: int, count: int) -> np.ndarray:
    """Where each of `count` near-equal shares of n things starts, then n."""
    index = np.arange(count + 1)
    return index * (n // count) + index * (n % count) // count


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
        object.__setattr__(self, "shards", whole("LocalShuffle's shards", self.shards, 1))

    @property
    def lanes(self) -> int:
        return self.shards

    def check(self, n: int) -> None:
        if 0 < n < self.shards:
            raise ValueError(f"{n} rows cannot fill {self.shards} shards. Pass shuffle=True, or fewer shards.")

    def rows(self, prepared: Array, positions: Array, n: int) -> Array:
        bounds = namespace(prepared, positions).asarray(share_bounds(n, self.shards), dtype=positions.dtype)
        within = positions // self.shards
        lane = positions - within * self.shards
        size = bounds[lane + 1] - bounds[lane] if n % self.shards else n // self.shards
        return bounds[lane] + permute(prepared, within, size, tweak=lane)


@dataclasses.dataclass(frozen=True)
class BlockShuffle(Order):
    """Take blocks of `size` rows in random order, and shuffle the rows of each `window` blocks together.

    For storage where random reads are slow.

    Examples:
        >>> rows, _ = jaxload.epoch_indices(key, 1000, 20, epoch=0, shuffle=jaxload.BlockShuffle(10, 2))
        >>> len(set((rows[0] // 10).tolist()))
        2
    """

    size: int
    window: int

    def __post_init__(self) -> None:
        for name in "size", "window":
            object.__setattr__(self, name, whole(f"BlockShuffle's {name}", getattr(self, name), 1))

    @property
    def nearby(self) -> int:
        return self.size * self.window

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
        short_window = short // window
        short_window_end = xp.minimum((short_window + 1) * window, blocks) * size - gap

        # Count as if the short block were whole: shuffle within a window, then look up the block in that slot.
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
