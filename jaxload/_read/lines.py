"""Text, line by line."""

import codecs
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxload._progress import progress
from jaxload._read.chunked import CHUNK_BYTES, Chunked
from jaxload._read.data import Guarded
from jaxload._read.files import File, Scratch, Storage
from jaxload._read.ragged import Ragged
from jaxload._read.source import Source
from jaxload._read.views import joined

LONGEST_LINE = 2**28


class Block(NamedTuple):
    """Where some whole lines lie in a file, or in its decompressed contents."""

    file: File
    start: int
    stop: int
    line: int  # the number of the first, from 1

    def decode(self, data: bytes) -> str:
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            line = self.line + data.count(b"\n", 0, error.start)
            raise ValueError(
                f"{self.file.name}, line {line}, is not UTF-8: it has the bytes {data[error.start : error.end]!r}. "
                "Convert the file to UTF-8."
            ) from None


def blocks(file: File, size: int) -> Iterator[tuple[Block, bytes]]:
    """A file's whole lines, about `size` bytes at a time, without a byte order mark."""
    start, line = 0, 1
    with file.contents() as stream:
        while data := stream.read(size):
            data += (rest := stream.readline(LONGEST_LINE))
            if len(rest) == LONGEST_LINE:
                line += data.count(b"\n")
                raise ValueError(f"{file.name}, line {line}, is over {LONGEST_LINE} bytes long. Is it a text file?")
            if not start and data.startswith(codecs.BOM_UTF8):
                start, data = 3, data[3:]
            yield Block(file, start, start + len(data), line), data
            start, line = start + len(data), line + int(np.count_nonzero(np.frombuffer(data, np.uint8) == 10))


def read_lines(file: File) -> Iterator[list[str]]:
    for block, data in blocks(file, 2**19):
        text = block.decode(data)
        lines = (text.replace("\r\n", "\n") if "\r" in text else text).split("\n")
        yield lines if lines[-1] else lines[:-1]


def split_lines(data: bytes) -> Ragged:
    memory = np.frombuffer(data, np.uint8)
    feeds = np.flatnonzero(memory == 10)
    starts = np.concatenate([[0], feeds + 1])
    stops = np.append(feeds - (memory[(feeds - 1).clip(0)] == 13), len(memory))
    count = len(starts) - (starts[-1] == len(memory))
    return Ragged("text", memory, starts[:count], (stops - starts)[:count, None])


class BlockIndex:
    """One pass over text files, after which any block can be read again. Compressed files are unpacked to disk."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files
        self.blocks: list[Block] = []
        self._unpacked: dict[int, int] = {}

    @functools.cached_property
    def _scratch(self) -> Scratch:
        return Scratch()

    def scan(self) -> Iterator[tuple[Block, bytes]]:
        with progress("Indexing", sum(file.size for file in self.files)) as advance:
            for file in self.files:
                for block, data in blocks(file, CHUNK_BYTES):
                    block.decode(data)
                    if file.compressed:
                        self._unpacked[len(self.blocks)] = self._scratch.write(data)
                    self.blocks.append(block)
                    yield block, data
                    advance(0 if file.compressed else len(data))
                advance(file.size if file.compressed else 0)

    def read(self, index: int) -> bytes:
        file, start, stop, _ = self.blocks[index]
        if index in self._unpacked:
            return self._scratch.read(self._unpacked[index], self._unpacked[index] + stop - start)
        data = file.read(start, stop)
        file.check()
        return data


def from_lines(files: Any, *, storage_options: dict[str, Any] | None = None) -> Source:
    """Read UTF-8 text files with a `str` for each line.

    Examples:
        >>> _ = pathlib.Path("poem.txt").write_text("one\\ntwo\\n")
        >>> jaxload.from_lines("poem.txt")[1]
        'two'
    """
    index = BlockIndex(Storage(storage_options).files(files))
    if any(file.remote or file.compressed for file in index.files):
        sizes = [len(split_lines(data)) for _, data in index.scan()]
        return Chunked(sizes, lambda number: split_lines(index.read(number)), split_lines(b""))

    # Local files are read where they lie. Their index is on disk too, so that memory does not grow with them.
    scratch, counts = Scratch(), dict.fromkeys(index.files, 0)
    for block, data in index.scan():
        lines = split_lines(data)
        scratch.write(np.column_stack([lines.starts + block.start, lines.shapes]))
        counts[block.file] += len(lines)
    spans = np.split(scratch.map().view(np.int64).reshape(-1, 2), np.cumsum(list(counts.values()))[:-1])

    def mapped(file: File, span: np.ndarray) -> Source:
        return Guarded(file, len(span), lambda: Ragged("text", file.map(), span[:, 0], span[:, 1:]))

    return joined(list(map(mapped, index.files, spans)), [file.name for file in index.files])
