"""How much an iterator reads at once, how far ahead, and on how many threads."""

import math
from typing import Any

import jax

from jaxload._arrays import Tree
from jaxload._checks import whole
from jaxload._place.placer import STACK
from jaxload._threads import CORES

PREFETCH_BYTES = 128 * 2**20
_GROUP_BYTES = 8 * 2**20
_GROUP_BATCHES = 128
_OBJECT_BYTES = 2**11  # a guess, which also keeps the objects of a group within the processor's caches


class Budget:
    """One read serves a `group` of batches, and one dispatch a `stack`. For users' code, both are a single batch."""

    def __init__(self, prefetch: Any, threads: Any) -> None:
        self._prefetch = None if prefetch is None else whole("prefetch", prefetch)
        self._threads = None if threads is None else whole("threads", threads)
        self.group = self.stack = 1
        self._bytes: int | None = None  # in a batch
        self._copied = 0  # those that are not Python objects

    def fit(self, template: Tree, rows: int, devices: int) -> None:
        """Group batches of `rows`, of data whose leaves are like `template`'s."""
        self._bytes = 0
        for leaf in jax.tree.leaves(template):
            values = rows * math.prod(leaf.shape[1:])
            self._copied += 0 if leaf.dtype == object else values * leaf.dtype.itemsize
            self._bytes += values * (_OBJECT_BYTES if leaf.dtype == object else leaf.dtype.itemsize)
        most = _GROUP_BATCHES if self._prefetch is None else min(_GROUP_BATCHES, self._prefetch // 3)
        group = max(1, min(most, _GROUP_BYTES // max(1, self._bytes)))
        self.stack = min(group, 2 * STACK if devices > 1 else STACK)  # a program on several uses threads anyway
        self.group = group - group % self.stack

    @property
    def threads(self) -> int:
        if self._prefetch == 0:
            return 0
        if self._threads is not None:
            return self._threads
        if self._bytes is None:  # users' code may wait for storage rather than compute
            return max(4, min(CORES, 16))
        return max(1, min(CORES - (self.group > 1), 8))  # small batches keep the consumer's core busy

    def paced(self, steps: int | None) -> bool:
        """Whether threads must prove their worth. Large copies let go of the GIL, so they need no trial."""
        batches = min(8 * self.group, math.inf if steps is None else steps)
        return self._threads is None and self._copied * batches <= _GROUP_BYTES

    def depth(self, batch_bytes: int | None) -> int:
        """How many groups may be under way, given the size of the latest batch."""
        if self._prefetch is not None:
            return max(1, (self._prefetch + 1) // self.group - 1)
        if (size := self._bytes if batch_bytes is None else batch_bytes) is None:
            return 1
        return max(2, min(self.threads + 2, PREFETCH_BYTES // max(1, size * self.group)))
