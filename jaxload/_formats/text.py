"""Text files, a block of whole lines at a time."""

import codecs
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxload._faults import DamagedFile
from jaxload._storage.files import File

BLOCK_BYTES = 4 * 2**20
LONGEST_LINE = 2**28


class Block(NamedTuple):
    """Some whole lines of a file, where they start in it, and the number of the first, from 1."""

    file: File
    start: int
    line: int
    data: bytes

    def text(self) -> str:
        try:
            return self.data.decode()
        except UnicodeDecodeError as error:
            line = self.line + self.data.count(b"\n", 0, error.start)
            raise DamagedFile(
                f"{self.file.name}, line {line}, is not UTF-8: it has the bytes "
                f"{error.object[error.start : error.end]!r}. Convert the file to UTF-8."
            ) from None

    def check_text(self) -> None:
        if not self.data.isascii():
            self.text()

    def feeds(self) -> int:
        """`data.count(b"\\n")`, without the GIL and in a fraction of the time."""
        return int(np.count_nonzero(np.frombuffer(self.data, np.uint8) == 10))

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each line starts in `data`, and its size without its ending."""
        memory = np.frombuffer(self.data, np.uint8)
        feeds = np.flatnonzero(memory == 10)
        starts = np.concatenate([[0], feeds + 1])
        stops = np.append(feeds - (memory[(feeds - 1).clip(0)] == 13), len(memory))
        count = len(starts) - (starts[-1] == len(memory))
        return starts[:count], (stops - starts)[:count]


def block_size(file: File, columns: int = 1) -> int:
    """The bytes to parse at once. A small file is still cut in two, for a second thread."""
    scale = min(4, 1 + columns // 250)  # each column of a block costs as much as a thousand cells
    return min(scale * BLOCK_BYTES, max(BLOCK_BYTES // 4, file.size // 2) if file.seekable else sys.maxsize)


def blocks(file: File, size: int, ends_early: Callable[[bytes], int] = lambda _: 0) -> Iterator[Block]:
    """A file in blocks of about `size` bytes, without a byte order mark.

    `ends_early(data)` gives the bytes at the end of `data` that begin a record which goes on, for the next block.
    """
    start, line, carried = 0, 1, b""
    with file.contents() as stream:
        while fresh := stream.read(max(size, len(carried))):
            rest = stream.readline(LONGEST_LINE)
            data = carried + fresh + rest
            if max(len(rest), len(carried)) >= LONGEST_LINE:
                line += 0 if carried else data.count(b"\n")
                raise DamagedFile(f"{file.name}, line {line}, is over {LONGEST_LINE} bytes long. Is it a text file?")
            if not start and b"\n" not in data and b"\r" in data[:-1]:
                raise ValueError(f"{file.name} ends its lines with CR alone. Save it with LF or CRLF.")
            if not start and data.startswith(codecs.BOM_UTF8):
                start, data = 3, data[3:]
            cut = len(data) - ends_early(data)
            data, carried = data[:cut], data[cut:]
            block = Block(file, start, line, data)
            if data:
                yield block
            start, line = start + len(data), line + block.feeds()
    if carried:
        raise DamagedFile(
            f"{file.name}, line {line}, opens a quote that is never closed. Close it, or copy the file again."
        )
