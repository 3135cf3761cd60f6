"""The endless run of rows that one shard of a stream reads."""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from jaxload._order.buffer import shuffled, through_buffer
from jaxload._order.keys import Key
from jaxload._threads import Threads

OPEN_FILES = 4  # part of the order, so it does not follow the thread count
_CHEAP_BYTES = 2**30  # what all shards together may read, so that they can split the rows exactly
_SLOW_SECONDS = 2e-3  # for the next blocks of the open files, beyond which threads read them
_FINEST = 16  # a file is split between shards in this many parts for each of them

Blocks = Callable[[list[Any]], Iterator[Iterator[list[Any]]]]  # for each of some files, its rows, some at a time


class _Share(NamedTuple):
    """Some files, each with a repeating pattern of the rows to take; and of their interleaved rows, every `step`-th."""

    files: list[tuple[Any, list[bool]]]
    first: int = 0
    step: int = 1


def _by_bytes(files: Sequence[Any], index: int, count: int) -> _Share:
    """Lay the files end to end, and take an equal length. A file across a boundary is split row by row."""
    total, before, mine, parts = sum(max(1, file.size) for file in files), 0, [], _FINEST * count
    for file in files:
        size = max(1, file.size)
        edges = [
            (2 * parts * (total * s - before * count) + size * count) // (2 * size * count) for s in (index, index + 1)
        ]
        low, high = (min(parts, max(0, edge)) for edge in edges)
        if low < high:
            # Part p of a file is its rows whose number, times a step that spreads them evenly, is p.
            step = next(each for each in itertools.count(_FINEST + 1) if math.gcd(each, parts) == 1)
            mine.append(
                (file, [True] if high - low == parts else [low <= row * step % parts < high for row in range(parts)])
            )
        before += size
    return _Share(mine)


class _Lane:
    """Some files one after another, with up to two blocks read ahead."""

    def __init__(self, blocks: Generator[list[Any], None, None]) -> None:
        self.blocks, self.ready, self.open = blocks, collections.deque[Any](), True

    def fetch(self) -> None:
        try:
            self.ready.append(next(self.blocks))
        except Exception as error:  # it is raised when its turn comes
            self.ready.append(None if isinstance(error, StopIteration) else error)
            self.open = False


class ShardRows:
    """Shard `index` of `count`, pass after pass. With a key, files are shuffled, read in turn and buffered.

    Attributes:
        threads: Those of the iterator that is reading now.
    """

    def __init__(
        self, files: list[Any], blocks: Blocks, key: Key | None, buffer_size: int, shard: tuple[int, int], cheap: bool
    ) -> None:
        """A file that is `cheap` takes no longer to read than its size suggests."""
        self._blocks, self._key, self._buffer_size, (self._index, count) = blocks, key, buffer_size, shard
        files = shuffled(key.child(0), files) if key else files
        whole = [(file, [True]) for file in files]
        # A shard whose share proves empty takes the next.
        self._shares = [_Share(whole, self._index, count), _Share(whole)]
        small = sum(file.size for file in files) * count <= _CHEAP_BYTES and (cheap or len(files) < 4 * count)
        if count > 1 and not small:
            self._shares.insert(0, _by_bytes(files, self._index, count))
        self.threads = [Threads(0)]

    def passes(self, skip: int, repeat: bool) -> Generator[Iterator[Any], None, None]:
        """Each pass's rows, but for the first `skip` of all."""
        shares, number = list(self._shares), 0
        while True:
            with self._pass(number, shares[0]) as rows:
                skipped = sum(1 for _ in itertools.islice(rows, skip))
                first = list(itertools.islice(rows, 1))
                yield itertools.chain(first, rows)
            if not repeat:
                return
            if not first and not skipped:
                del shares[0]
            if not shares:
                raise ValueError("The files hold no rows, so they cannot fill a batch. Check them, and read.")
            more, skip = divmod(skip - skipped, skipped) if skipped else (0, skip)  # every pass has as many rows
            number += 1 + more

    @contextlib.contextmanager
    def _pass(self, number: int, share: _Share) -> Iterator[Iterator[Any]]:
        key = self._key and self._key.child(1 + number)
        # Shards that split the interleaved rows must see them in one order, whatever pass each is in.
        files = shuffled(key, share.files) if key and share.step == 1 else share.files
        width = OPEN_FILES if key else 1
        lanes = [_Lane(_chosen(self._blocks, files[lane::width])) for lane in range(min(width, len(files)))]
        try:
            rows: Iterator[Any] = itertools.chain.from_iterable(
                _in_turn([_rows(x, lanes, self.threads) for x in lanes])
            )
            rows = itertools.islice(rows, share.first, None, share.step) if share.step > 1 else rows
            yield through_buffer(key.child(self._index), rows, self._buffer_size) if key else rows
        finally:
            for lane in lanes:
                try:  # noqa: SIM105 (when Python ends, `contextlib` may be gone first)
                    lane.blocks.close()
                except ValueError:  # a thread is still inside it, and will drop it
                    pass


def _chosen(blocks: Blocks, files: list[tuple[Any, list[bool]]]) -> Generator[list[Any], None, None]:
    for (_, pattern), of_file in zip(files, blocks([file for file, _ in files])):
        taken = itertools.cycle(pattern)
        for block in of_file:
            yield block if len(pattern) == 1 else list(itertools.compress(block, taken))


def _rows(lane: _Lane, lanes: list[_Lane], threads: list[Threads]) -> Iterator[Any]:
    def blocks() -> Iterator[list[Any]]:
        usual = 0.0  # seconds; opening a file may be slow where its later blocks are quick
        while True:
            if not lane.ready:  # the others will soon run dry too, so they all read at once
                start, hungry = perf_counter(), [each for each in lanes if each.open and len(each.ready) < 2]
                threads[0].map(_Lane.fetch, hungry, slow=usual > _SLOW_SECONDS)
                usual += (perf_counter() - start - usual) / 4
            if (block := lane.ready.popleft()) is None:
                return
            if isinstance(block, Exception):
                raise block
            yield block

    return itertools.chain.from_iterable(blocks())


def _in_turn(lanes: Sequence[Iterator[Any]]) -> Iterator[Iterator[Any]]:
    turns: Iterator[Iterator[Any]] = iter(lanes)
    for alive in range(len(lanes), 0, -1):
        turns = itertools.cycle(itertools.islice(turns, alive))
        yield map(next, turns)  # until a lane ends; the cycle has then moved past it
