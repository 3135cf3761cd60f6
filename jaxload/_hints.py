"""What a reader is told about the reads to come."""

from typing import Any, NamedTuple

from jaxload import _buffers
from jaxload._threads import Threads


class Cost(NamedTuple):
    """The processor's seconds for a read, and the bytes that it gave."""

    seconds: float
    bytes: int


class Hints(NamedTuple):
    """How an iterator reads. Sources use this to choose what to fetch and keep. It never changes a value.

    Attributes:
        threads: The only threads that a read may spread its work over. They close with the iterator.
        exclusive: Whether users' objects are called by one thread at a time.
        batch: The most rows to give users' code in one call.
        block: How many consecutive rows are read close together in time. 0 is stored order, and None a global shuffle.
        window: With `block`, how many rows are in use at a time, so that their chunks can stay in memory.
        share: The fraction of the rows around those read that this process reads too.
        reach: The fraction of the data that this process comes near in an epoch.
        sweep: Changes with each pass over the data. None for a read that is part of none.
        empty: Gives memory for a batch of numbers, which the reader must not keep.
        inputs: Where to note what it took to read stored rows for users' code.
    """

    threads: Threads
    exclusive: bool = True
    batch: int = 2**62
    block: int | None = 0
    window: int = 0
    share: float = 1.0
    reach: float = 1.0
    sweep: Any = None
    empty: _buffers.Empty = _buffers.empty
    inputs: list[Cost] | None = None

    @property
    def in_blocks(self) -> bool:
        """Whether whole blocks may be worth fetching. In stored order, neighbouring rows share requests anyway."""
        return self.share >= 1 and self.block != 0

    def scaled(self, rows_each: float) -> "Hints":
        """For a source that has `rows_each` rows under each of the reader's."""
        block = self.block and max(1, int(self.block * rows_each))
        batch = min(2**62, max(1, int(self.batch * rows_each)))
        return self._replace(batch=batch, block=block, window=int(self.window * rows_each))
