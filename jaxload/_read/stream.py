"""Files read from start to end, several at a time."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

from jaxload._read.files import File
from jaxload._read.lines import read_lines
from jaxload._read.rows import snapshot
from jaxload._threads import ahead

_ROWS = 64  # of a user's reader, handed over at once

Reader = Callable[[str], Iterable[Any]]


@contextlib.contextmanager
def interleaved(files: Sequence[File], read: Reader | None, width: int, threads: int) -> Iterator[Iterator[Any]]:
    """The files' rows, taken in turn from `width` lanes. The first `threads` lanes read ahead."""
    with contextlib.ExitStack() as stack:
        lanes = []
        for lane in range(min(width, len(files))):
            blocks = ahead(lambda block: block, _blocks(files[lane::width], read), int(lane < threads), 2)
            lanes.append(itertools.chain.from_iterable(stack.enter_context(contextlib.closing(blocks))))
        yield itertools.chain.from_iterable(_in_turn(lanes))


def _in_turn(lanes: Sequence[Iterator[Any]]) -> Iterator[Iterator[Any]]:
    turns: Iterator[Iterator[Any]] = iter(lanes)
    for alive in range(len(lanes), 0, -1):
        turns = itertools.cycle(itertools.islice(turns, alive))
        yield map(next, turns)  # until a lane ends; the cycle has then moved past it


def _blocks(files: Sequence[File], read: Reader | None) -> Generator[list[Any], None, None]:
    for file in files:
        if read is None:
            yield from read_lines(file)
            continue
        block = []
        try:
            for row in read(file.path):
                block.append(snapshot(row))  # the reader may reuse it, and a transform may change it
                if len(block) == _ROWS:
                    yield block
                    block = []
        except Exception as error:
            error.add_note(f"Raised while reading {file.name}.")
            yield block  # the rows before the fault are still due
            raise
        yield block
