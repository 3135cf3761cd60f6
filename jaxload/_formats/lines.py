"""Text, line by line."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxload._formats.records import Records
from jaxload._formats.text import Block, block_size, blocks
from jaxload._source.source import Source
from jaxload._storage.files import File
from jaxload._storage.indexes import Index, Scanning, indexed
from jaxload._storage.listing import Storage
from jaxload._storage.paths import PathLike, Paths


class Lines(Records):
    """A `str` for each line."""

    kind, unit = "text", ("line", 1)


def read_lines(file: File, tolerant: bool = False) -> Iterator[list[Any]]:
    """A file's lines, many at a time. If `tolerant`, a line that is not UTF-8 is its error."""
    for block in blocks(file, 2**19):
        try:
            text = block.text()
        except ValueError:
            if not tolerant:
                raise
            spans = enumerate(zip(*block.spans()), block.line)
            yield [_or_error(Block(file, 0, line, block.data[start : start + size])) for line, (start, size) in spans]
            continue
        lines = (text.replace("\r\n", "\n") if "\r" in text else text).split("\n")
        yield lines if lines[-1] else lines[:-1]


def _or_error(line: Block) -> str | ValueError:
    try:
        return line.text()
    except ValueError as error:
        return error.with_traceback(None)


def _scan(file: File, scanning: Scanning) -> Index:
    table = bytearray()
    for block in blocks(file, block_size(file)):
        block.check_text()
        starts, sizes = block.spans()
        table += np.column_stack([starts + block.start, sizes]).data
        scanning.advance(len(block.data))
    return Index(np.frombuffer(table, np.int64).reshape(-1, 1, 2))


def from_lines(files: Paths, *, index: PathLike | None = None, storage_options: dict[str, Any] | None = None) -> Source:
    """Read UTF-8 text files with a `str` for each line. Their index is kept in the folder `index`, or the user's cache.

    Examples:
        >>> _ = pathlib.Path("poem.txt").write_text("one\\ntwo\\n")
        >>> jaxload.from_lines("poem.txt")[1]
        'two'
    """
    storage = Storage(storage_options)
    listing = storage.list(files, one_kind=True)
    found = [file.unpacked() for file in storage.data_files(listing)]
    return Lines(listing, found, [each.table for each in indexed(found, "lines", _scan, index, storage)])
