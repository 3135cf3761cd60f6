"""Indexing in worker processes, for scans that hold the GIL."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

from jaxload._checks import checked_int
from jaxload._storage.files import File
from jaxload._storage.indexes import Index, Scanning
from jaxload._threads import Threads
from jaxload._workers.pool import Workers

type Scan = Callable[[File, Scanning], Index]


@contextlib.contextmanager
def in_workers(scan: Scan, count: int, files: int) -> Iterator[Scan]:
    """`scan`, run by up to `count` processes. None is started until a file proves to have no index."""
    count, lock, started = min(checked_int("workers", count), files), threading.Lock(), list[Workers]()

    def delegated(file: File, scanning: Scanning) -> Index:
        if "memory://" in file.path:  # which only this process can see
            return scan(file, scanning)
        with lock:
            if not started:
                started.append(Workers(count, functools.partial(_quietly, scan), scan))
        return started[0].call(file)

    try:
        yield delegated if count else scan
    finally:
        for workers in started:
            workers.close()


def _quietly(scan: Scan, file: File, threads: Threads) -> Index:
    return scan(file, Scanning(threads, lambda _: None))
