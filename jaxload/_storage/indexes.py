"""Keeping what a pass over a file has found, so that the pass is made once."""

import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxload._arrays import raw
from jaxload._progress import progress
from jaxload._storage.files import File
from jaxload._storage.listing import Storage
from jaxload._storage.paths import PathLike, is_url, normal
from jaxload._threads import Threads

_FORMAT = 4  # raise this when any scan would find something else


class Index(NamedTuple):
    """What a scan of one file found: an int64 array, and anything else that JSON can hold."""

    table: np.ndarray
    facts: Any = None


class Scanning(NamedTuple):
    """What a scan may use: threads, and a function to call with each count of bytes that it has read."""

    threads: Threads
    advance: Callable[[float], None]


def default_folder() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxload", "indexes")


def indexed(
    files: Sequence[File], kind: Any, scan: Callable[[File, Scanning], Index], folder: PathLike | None, storage: Storage
) -> list[Index]:
    """Each file's index, from `folder` if it is there and fresh. `kind` is all that decides `scan`'s result."""
    root = normal(default_folder() if folder is None else folder).rstrip("/")

    def get(file: File) -> Index:
        path = f"{root}/{hashlib.sha256(repr((_FORMAT, kind, file.path)).encode()).hexdigest()[:32]}.index"
        version, told = repr((file.size, file.version)), 0.0

        def advance_within(amount: float) -> None:
            nonlocal told
            advance(amount := min(amount, file.size - told))  # a compressed file gives more than its size
            told += amount

        if file.version is None or (index := _load(storage, path, version)) is None:
            file.settle()
            index = scan(file, Scanning(threads, advance_within))
            file.check()
            if file.version is not None:
                _save(storage, path, version, index)
        advance_within(file.size)
        return index

    waits = is_url(root) or any(file.remote for file in files)
    total = sum(file.size for file in files)
    with Threads.for_reading(waits) as threads, progress("Indexing", total) as advance:
        return threads.map(get, files, slow=True)


def _load(storage: Storage, path: str, version: str) -> Index | None:
    """An index is a line of JSON, the table's bytes, and a checksum of both."""
    try:
        (data,) = storage.read_all([path])
    except OSError:
        return None
    if len(data) <= 4 or zlib.crc32(memoryview(data)[:-4]) != int.from_bytes(data[-4:], "little"):
        return None
    head = json.loads(data[: (end := data.index(b"\n") + 1)])
    return Index(np.ndarray(head["shape"], "<i8", data, end), head["facts"]) if head["version"] == version else None


def _save(storage: Storage, path: str, version: str, index: Index) -> None:
    head = json.dumps({"version": version, "shape": index.table.shape, "facts": index.facts}).encode() + b"\n"
    table = raw(index.table.astype("<i8", copy=False))
    with contextlib.suppress(OSError):  # then it is only made again next time
        storage.at(path).write(path, [head, table, zlib.crc32(table, zlib.crc32(head)).to_bytes(4, "little")])
