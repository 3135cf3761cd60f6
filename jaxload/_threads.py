"""The one way that jaxload uses threads: an ordered map that works ahead of its consumer."""

import atexit
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

from jaxload._pace import Pace

T = TypeVar("T")
R = TypeVar("R")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_END = object()
_pools: "weakref.WeakSet[_Pool]" = weakref.WeakSet()
_working_for = threading.local()


def ahead(
    fn: Callable[[T], R], items: Iterable[T], threads: int, depth: int | Callable[[], int], paced: bool = False
) -> Generator[R, None, None]:
    """Yield `fn(item)` in order, with up to `depth` items begun and not yet yielded.

    `depth` may be a function, asked at each turn. An error is raised in its item's turn. Closing or dropping the
    generator stops the threads. If `paced`, they are used only while that proves faster.
    """
    if not threads:
        for item in items:  # not `map`, which would take a StopIteration from `fn` for the end
            yield fn(item)
        return
    limit = depth if callable(depth) else lambda: depth
    pool, pace = _Pool(fn, items, threads), Pace() if paced else None
    finalizing = sys.is_finalizing  # by then, this module's names may be gone
    parent = getattr(_working_for, "pool", pool)
    try:
        pool.allow(0 if pace else limit())
        while True:
            asked, threaded = time.perf_counter(), pool.pending > 0
            result = pool.take() if threaded else pool.do_next()
            if parent.stopped:
                raise RuntimeError("The iterator that asked for this work was closed.")
            if result is _END:
                return
            if pace:
                pace.turn(asked, threaded, pool.pending)
            if not pace or pace.threaded:
                pool.allow(limit())
            yield result
    finally:
        pool.stop()
        if not finalizing():
            pool.join(time.monotonic() + 0.1)


def parallel(fn: Callable[[T], R], items: Sequence[T], threads: int = CORES) -> list[R]:
    """`[fn(item) for item in items]`, on threads."""
    return list(ahead(fn, items, threads if min(threads, len(items)) > 1 else 0, len(items)))


class _Pool:
    """Daemon threads, since `concurrent.futures` makes the interpreter wait at exit for a stalled read."""

    def __init__(self, fn: Callable[[Any], Any], items: Iterable[Any], threads: int) -> None:
        self.fn, self.items, self.threads = fn, iter(items), threads
        self.workers: list[threading.Thread] = []
        self.permits: SimpleQueue[bool] = SimpleQueue()
        self.boxes: SimpleQueue[SimpleQueue[tuple[Any, BaseException | None]]] = SimpleQueue()
        self.turn = threading.Lock()
        self.pending = 0
        self.stopped = False

    def allow(self, depth: int) -> None:
        while self.pending < depth:
            self.pending += 1
            self.permits.put(True)
            if len(self.workers) < min(self.threads, self.pending):
                worker = threading.Thread(target=self.work, name="jaxload", daemon=True)
                _pools.add(self)
                worker.start()
                self.workers.append(worker)

    def work(self) -> None:
        _working_for.pool = self
        while self.permits.get() and not self.stopped:
            box: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
            try:
                with self.turn:
                    self.boxes.put(box)
                    item = next(self.items, _END)
                box.put((_END if item is _END else self.fn(item), None))
            except BaseException as error:
                box.put((None, error))

    def do_next(self) -> Any:
        """On the caller's thread, while no other has work."""
        with self.turn:
            item = next(self.items, _END)
        return _END if item is _END else self.fn(item)

    def take(self) -> Any:
        result, error = self.boxes.get().get()
        self.pending -= 1
        if error is not None:
            try:
                raise error
            finally:
                del error  # or its traceback and this frame keep each other alive
        return result

    def stop(self) -> None:
        self.stopped = True
        for _ in self.workers:
            self.permits.put(False)

    def join(self, deadline: float) -> None:
        for worker in self.workers:
            if worker is not threading.current_thread():
                worker.join(max(0.0, deadline - time.monotonic()))
        # A generator of items may hold threads and files of its own.
        if (close := getattr(self.items, "close", None)) and self.turn.acquire(blocking=False):
            close()
            self.turn.release()


@atexit.register
def _stop_all() -> None:
    """A daemon thread that is still inside C++ when Python ends can abort the process."""
    pools, deadline = list(_pools), time.monotonic() + 1
    for pool in pools:
        pool.stop()
    for pool in pools:
        pool.join(deadline)
