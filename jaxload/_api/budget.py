"""How much an iterator reads at once, how far ahead, and on how many threads."""

import math
from collections.abc import Iterator
from typing import Any

import jax

from jaxload._arrays import Tree
from jaxload._checks import whole
from jaxload._place.placer import STACK
from jaxload._threads import CORES

PREFETCH_BYTES = 128 * 2**20
_GROUP_BYTES = 8 * 2**20
_GROUP_BATCHES = 128
_OBJECT_BYTES = 2**11  # at least, which keeps the objects of a group within the processor's caches


class Budget:
    """One read serves a `group` of batches at most, and one dispatch a `stack`. Until `fit`, both are one batch."""

    def __init__(self, prefetch: Any, threads: Any) -> None:
        self._prefetch = None if prefetch is None else whole("prefetch", prefetch)
        self._threads = None if threads is None else whole("threads", threads)
        self.group = self.stack = 1
        self.batch_bytes: int | None = None  # once known: of the latest batch
        self._users_code = True
        self._dense_bytes = self._objects = 0  # in a batch

    def fit(self, template: Tree, rows: int, devices: int) -> None:
        """Group batches of `rows`, of data that allows it and whose leaves are like `template`'s."""
        for leaf in jax.tree.leaves(template):
            values = rows * math.prod(leaf.shape[1:])
            if leaf.dtype == object:
                self._objects += values
            else:
                self._dense_bytes += values * leaf.dtype.itemsize
        self._users_code, self.batch_bytes = False, None if self._objects else self._dense_bytes
        most = _GROUP_BATCHES if self._prefetch is None else min(_GROUP_BATCHES, self._prefetch // 3)
        group = max(1, min(most, _GROUP_BYTES // max(1, self._dense_bytes + self._objects * _OBJECT_BYTES)))
        self.stack = min(group, 2 * STACK if devices > 1 else STACK)  # a program on several uses threads anyway
        if self._objects and jax.process_count() > 1:  # each has groups of its own, but all must dispatch alike
            self.stack = 1
        self.group = group - group % self.stack

    def sizes(self) -> Iterator[int]:
        """The batches in each group: few at first, so that the first comes soon."""
        size = self.stack
        while True:
            if (most := self._affordable()) < self.stack:
                yield from [1] * self.stack
            else:
                yield min(size, most)
                size = min(2 * size, self.group)

    def _affordable(self) -> int:
        """Only a read shows how large objects are."""
        if not self._objects:
            return self.group
        most = min(self.group, _GROUP_BYTES // self.batch_bytes) if self.batch_bytes else 0
        return most - most % self.stack

    @property
    def threads(self) -> int:
        if self._prefetch == 0:
            return 0
        if self._threads is not None:
            return self._threads
        if self._users_code:  # it may wait for storage rather than compute
            return max(4, min(CORES, 16))
        return max(1, min(CORES - (self.group > 1), 8))  # small batches keep the consumer's core busy

    def paced(self, steps: int | None) -> bool:
        """Whether threads must prove their worth. Large copies let go of the GIL, so they need no trial."""
        batches = min(8 * self.group, math.inf if steps is None else steps)
        return self._threads is None and self._dense_bytes * batches <= _GROUP_BYTES

    def depth(self) -> int:
        """How many groups may be under way."""
        if self._prefetch is not None:
            return max(1, (self._prefetch + 1) // self.group - 1)
        if self.batch_bytes is None:
            return 1
        return max(2, min(self.threads + 2, PREFETCH_BYTES // max(1, self.batch_bytes * max(1, self._affordable()))))
