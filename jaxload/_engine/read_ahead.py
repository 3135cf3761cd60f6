"""How much an iterator reads at once, how far ahead, and on how many threads."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxload._buffers import PREFETCH_BYTES
from jaxload._checks import checked_int
from jaxload._hints import Cost
from jaxload._pace import Pace
from jaxload._take import SHARED_BYTES
from jaxload._threads import CORES, REMOTE_THREADS

GROUP_BYTES = 16 * 2**20  # each read takes the GIL from the consumer a few times, so fewer reads are quicker
_GROUP_BATCHES = 128
_GROUP_SECONDS = 2e-3  # for users' code; beyond this, a larger group only delays its first batch
# A read pays for each file, set and column that it visits, however few its rows. While reading is more than this
# share of a group's time, the group grows, up to those seconds.
_READING_SHARE, _LONGEST_GROUP = 0.1, 0.25
_OF_A_STEP = 0.6  # a read that holds the GIL must be over when the step is, or the consumer waits for it
_UNHURRIED = 16  # batches; the uploads of more would outlast a step, and contest the GIL
_CACHE_LINE = 64
_SMALL_BATCH = 2**18  # bytes; such batches keep the consumer's core busy
_REMOTE_ROWS = 1024  # enough to keep every connection busy


class ReadAhead:
    """One read serves a group of batches. Where their size or cost is unknown, groups start at one batch and grow.

    Attributes:
        threads: How many threads read.
        pace: Whether those prove their worth, and how long a step takes.
    """

    def __init__(
        self,
        prefetch: Any,
        threads: Any,
        workers: int,
        source: Any,
        rows: int,
        batch_bytes: int | None,
        steps: int | None,
    ) -> None:
        """`source` is the reader, and `rows` is this process's share of a batch. `batch_bytes` may be unknown."""
        self._prefetch = None if prefetch is None else checked_int("prefetch", prefetch)
        self._workers, self._computes, self._remote = workers, source.computes or workers > 0, source.remote
        self._limit = _GROUP_BATCHES if self._prefetch is None else min(_GROUP_BATCHES, (self._prefetch + 1) // 3 or 1)
        self._limit = min(self._limit, -(-_REMOTE_ROWS // rows)) if self._remote else self._limit
        # Python objects are made, copied and freed again, which is far quicker while they stay in the cache.
        self._group_bytes = GROUP_BYTES // 8 if batch_bytes is None and not (workers or self._remote) else GROUP_BYTES
        self._bytes: int | None = None
        self._holds_gil = (source.computes or batch_bytes is None) and not (workers or self._remote)
        self._wanted = self._most = self._next = 1
        self._quickest = math.inf  # the seconds of the shortest read so far
        if batch_bytes is not None and not (self._computes or self._remote):
            self.measured(batch_bytes)
            self._next = self._wanted
        if threads is not None or self._prefetch == 0:
            self.threads = checked_int("threads", threads or 0) if self._prefetch != 0 else 0
        elif source.takes_turns:
            self.threads = 1
        elif self._remote or self._computes:  # users' code may wait for storage, and not compute
            self.threads = REMOTE_THREADS if self._remote else max(CORES, 4)
        else:
            self.threads = _copying_threads(source, rows, batch_bytes)
        self.threads = max(self.threads, workers + 1) if workers and self._prefetch != 0 else self.threads
        # Large copies let go of the GIL, so they need no trial.
        copied = (batch_bytes or 0) * min(8 * self._most, math.inf if steps is None else steps)
        in_doubt = copied <= GROUP_BYTES or source.opens_files
        self.pace = Pace(trial=threads is None and not (workers or self._remote) and in_doubt)
        self._next = self._next if self.pace.trial else max(1, self._next // 8)  # so that the consumer starts sooner

    def measured(
        self, batch_bytes: int, batches: int = 1, seconds: float = math.inf, inputs: Sequence[Cost] = ()
    ) -> None:
        """A read of some `batches` took so many `seconds`, of which part went into the `inputs` for users' code."""
        most, allowed = self._group_bytes // max(1, batch_bytes), math.inf
        self._quickest = min(self._quickest, seconds)
        if self._computes:
            reading, read = map(sum, zip(*inputs, (0, 0)))
            most = min(most, GROUP_BYTES * batches // max(1, read))
            allowed = max(_GROUP_SECONDS * (5 if self._workers else 1), min(reading / _READING_SHARE, _LONGEST_GROUP))
        if self._holds_gil and self.pace.hiding and self._quickest < _OF_A_STEP * self.pace.step:
            allowed = min(allowed, _OF_A_STEP * self.pace.step)
        if allowed < math.inf:
            most = min(most, int(allowed * batches / max(1e-9, seconds)))
        self._bytes, self._wanted = batch_bytes, max(1, min(most, _GROUP_BATCHES))
        self._most = min(self._wanted, self._limit)

    def unhurried(self, batches: int) -> bool:
        """Whether a thread can upload so many batches while the consumer is in its step."""
        return self.pace.hiding and batches <= _UNHURRIED

    def group(self) -> int:
        """The batches for the next read."""
        alone = self._prefetch is not None and not self.pace.threaded  # then nothing else is under way
        size = min(self._next, min(self._wanted, (self._prefetch or 0) + 1) if alone else self._most)
        self._next = 2 * size
        return size

    def depth(self) -> int:
        """How many groups may be under way."""
        if self._prefetch is not None:
            return max(1, (self._prefetch + 1) // self._limit - 1)
        if self._bytes is None:
            return max(1, self._workers)
        useful = 4 if self._remote and not self._computes else min(self.threads, self.pace.width) + 2
        return max(2, self._workers + 1, min(useful, PREFETCH_BYTES // max(1, self._bytes * self._most)))


def _copying_threads(source: Any, rows: int, batch_bytes: int | None) -> int:
    """For a source that runs no code of the user's."""
    readers = list(source.walk())
    stores = [each for each in readers if not each.sources]
    objects = any(leaf.ragged or leaf.dtype == object for each in stores for leaf in jax.tree.leaves(each.spec))
    laborious = any(each.laborious for each in readers)
    if objects and not laborious:
        return 1  # making Python objects holds the GIL, so a second thread would only contest it
    fetched = max(batch_bytes or math.inf, rows * len(jax.tree.leaves(source.spec)) * _CACHE_LINE)
    spare = fetched < _SMALL_BATCH and not laborious  # a core for the consumer
    return max(1, min(CORES - spare, 16 if (batch_bytes or 0) > SHARED_BYTES else 8))
