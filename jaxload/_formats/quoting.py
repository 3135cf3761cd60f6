"""Where the records and fields of CSV begin and end, given its quotes."""

import re
from collections.abc import Iterator

import numpy as np

from jaxload._formats.text import Block


def _quoted(delimiter: str, quotes: bool = True) -> bytes:
    """A pattern for a field in quotes. Only a quote at the start of a field opens one."""
    return rb'(?<![^%b\n])"(?:[^"]++|"")*+"' % re.escape(delimiter).encode() if quotes else rb"(?!)"


def _tidy(data: bytes, delimiter: str) -> bool:
    """Whether all quotes are in pairs around whole fields, as programs write them. The patterns take far longer."""
    if b'"' not in data:
        return True
    memory = np.frombuffer(data, np.uint8)
    quotes, edges = np.flatnonzero(memory == ord('"')), np.zeros(256, bool)
    edges[list(b'"\n' + delimiter.encode())] = True
    before, after = (memory.take(places, mode="clip") for places in (quotes[::2] - 1, quotes[1::2] + 1))
    returns = quotes[1::2][~edges[after]]
    crlf = (memory[returns + 1] == 13) & (memory.take(returns + 2, mode="clip") == 10)
    return bool(len(before) == len(after) and edges[before].all() and crlf.all())


def check_quotes(block: Block, delimiter: str) -> None:
    """Text after a closing quote shows that quotes are no syntax here. Reading them as such would swallow rows."""
    if _tidy(block.data, delimiter):
        return
    plain, ends = rb'[^"]++|(?<=[^%b\n])"', rb"(?=[ \t]*(?:%b|\r?\n|\Z))"
    plain, ends = (each % re.escape(delimiter).encode() for each in (plain, ends))
    good = re.match(rb"(?:%b|%b%b)*+" % (plain, _quoted(delimiter), ends), block.data).end()  # type: ignore[union-attr]
    if good < len(block.data):
        raise ValueError(
            f"{block.file.name}, line {block.line + block.data.count(10, 0, good)}, has text after a closing quote. "
            "If quotes in this file are ordinary characters, pass quotes=False."
        )


def unfinished(data: bytes, delimiter: str) -> int:
    """The bytes at the end of `data` that belong to a record whose quote is still open."""
    if _tidy(data, delimiter):
        return 0
    stray = rb'(?<=[^%b\n])"' % re.escape(delimiter).encode()
    opening = re.match(rb'(?:[^"]++|%b|%b)*+' % (_quoted(delimiter), stray), data).end()  # type: ignore[union-attr]
    if opening == len(data):
        return 0
    blanked = re.sub(_quoted(delimiter), lambda field: bytes(len(field[0])), data[:opening])
    return len(data) - blanked.rfind(b"\n") - 1


def records_of(block: Block, delimiter: str, quotes: bool) -> Iterator[tuple[int, re.Match[bytes]]]:
    """Each record that is not blank, with its first line."""
    line, spare = block.line, b' \t"\r\n' + delimiter.encode()
    for record in re.finditer(rb'(?:[^"\n]++|%b|")*+\n?' % _quoted(delimiter, quotes), block.data):
        if record[0].strip(spare) or not _is_blank(fields_of(record[0], delimiter, quotes)):
            yield line, record
        line += record[0].count(b"\n")


def fields_of(record: bytes, delimiter: str, quotes: bool) -> list[bytes]:
    """A record's fields as they stand."""
    escaped = re.escape(delimiter).encode()
    pattern = rb"((?:%b)?+[^%b\n]*+)%b" % (_quoted(delimiter, quotes), escaped, escaped)
    return [each.removesuffix(b"\r") for each in re.findall(pattern, record.removesuffix(b"\n") + delimiter.encode())]


def _is_blank(fields: list[bytes]) -> bool:
    return not any(each.strip(b' \t"') for each in fields) and fields != [b'""']
