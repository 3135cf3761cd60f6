"""The one place that starts threads."""

import atexit
import collections
import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from queue import SimpleQueue
from time import monotonic, perf_counter, sleep
from typing import Any, Self

from jaxload._pace import QUICK_TURN, Pace
from jaxload._process import process_wide

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
WAITING_THREADS = 32  # for work that mostly waits for remote storage
REMOTE_THREADS = max(CORES, WAITING_THREADS)  # for work that also decodes what comes

_WAVE = 8  # items for each thread, between the times when all threads wait for the slowest
_SURELY_USEFUL = 8  # threads for work that is known to let go of the GIL, whatever a trial says of the rest
_END = object()
_running: "weakref.WeakSet[Threads]" = weakref.WeakSet()


class _OwnedLock:
    """A lock that its holder may take again, and that knows who holds it."""

    def __init__(self) -> None:
        self._lock, self._depth = threading.RLock(), 0
        self.holder: int | None = None

    def __enter__(self) -> None:
        self._lock.acquire()
        self.holder, self._depth = threading.get_ident(), self._depth + 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.holder = None
        self._lock.release()


users_lock = process_wide(_OwnedLock)
"""Held while a user's object is called. There is only one, because two objects may share a file or a C library."""


class Threads:
    """Up to `count` threads, started as they are needed, which work inside the context that `around` gives.

    They are daemons, since `concurrent.futures` would make the interpreter wait at exit for a stalled read.

    Attributes:
        kept: What each reader keeps until these threads are closed.
    """

    def __init__(self, count: int, around: Callable[[], Any] = contextlib.nullcontext, name: str = "jaxload") -> None:
        self.count, self._around, self._name = count, around, name
        self.closed = False
        self.kept: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._useful: Callable[[], int] = lambda: count
        self._threads: list[threading.Thread] = []
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._unfinished, self._lock = 0, threading.Lock()
        self._beside: list[Threads] = []

    @classmethod
    def for_reading(cls, remote: bool) -> Self:
        return cls(REMOTE_THREADS if remote else CORES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def beside(self, count: int) -> "Threads":
        """Other threads that close with these, for work that these would all be waiting for."""
        self._beside.append(others := Threads(count, self._around, self._name))
        others.closed = self.closed
        return others

    def submit(self, job: Callable[[], None]) -> None:
        """Run `job`, which must not raise, on some thread."""
        with self._lock:
            self._unfinished += 1
            if len(self._threads) < min(self.count, self._unfinished):
                _running.add(self)
                self._threads.append(threading.Thread(target=self._serve, name=self._name, daemon=True))
                self._threads[-1].start()
        self._jobs.put(job)

    def _serve(self) -> None:
        with self._around():
            while (job := self._jobs.get()) and not self.closed:
                job()
                del job
                with self._lock:
                    self._unfinished -= 1
        self._jobs.put(None)  # for the next thread

    def close(self, patience: float = 0.1, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Let the threads end, and give them `patience` seconds to do so."""
        self.closed = True
        self.kept.clear()
        for others in self._beside:
            others.close(patience)
        if self._threads and not finalizing():
            self._jobs.put(None)
            deadline = monotonic() + patience
            for thread in self._threads:
                if thread.is_alive() and thread is not threading.current_thread():
                    thread.join(max(0.0, deadline - monotonic()))

    def _usable(self) -> bool:
        """A thread that holds the users' lock must not wait for others, which may need it."""
        return self.count > 0 and users_lock().holder != threading.get_ident()

    def map[T, R](self, fn: Callable[[T], R], items: Sequence[T], *, slow: bool = False) -> list[R]:
        """`[fn(item) for item in items]`. The caller works, and idle threads help if the items are or prove `slow`.

        Of several errors, the earliest item's is raised.
        """
        results: list[Any] = []
        if not slow:
            start = perf_counter()
            while (done := len(results)) < len(items) and (done < 2 or perf_counter() - start < done * QUICK_TURN / 2):
                results += [fn(item) for item in items[done : done + min(max(1, done), 16)]]
        if len(results) == len(items):
            return results
        shared, helpers = _SharedWork(self, fn, items, results), list[threading.Lock]()
        # A thread of this pool is busy already. Any other caller counts as one more.
        most = self.count - (threading.current_thread() not in self._threads) if self._usable() else 0
        most = min(most, max(self._useful(), _SURELY_USEFUL * slow))
        for left in shared.work():
            while self._unfinished < most and len(helpers) < left:
                helpers.append(threading.Lock())
                self.submit(functools.partial(shared.help, helpers[-1]))
        for theirs in helpers:  # this waits for a helper at work, and turns away one that has not begun
            theirs.acquire()
        return shared.finish()

    def imap[T, R](self, fn: Callable[[T], R], items: Iterator[T]) -> Iterator[R]:
        """`map` for slow items that are large and slow to make. Each thread makes one in turn, and then works on it."""
        turn, boxes = threading.Lock(), collections.deque[Any]()

        def take_some(_: int) -> None:
            for _ in range(_WAVE):
                try:
                    with turn:
                        boxes.append(box := [_END, None])
                        if (item := next(items, _END)) is _END:
                            return
                    box[0] = fn(item)  # type: ignore[arg-type]
                except Exception as error:
                    box[1] = error
                    return

        while True:
            self.map(take_some, range(CORES), slow=True)
            while boxes:
                if (result := _opened(boxes.popleft())) is _END:
                    return
                yield result

    def ahead[T, R](
        self,
        fn: Callable[[T], R],
        items: Iterable[T],
        depth: Callable[[], int],
        pace: Pace | None = None,
        batches: Callable[[R], int] = lambda _: 1,
    ) -> Generator[R, None, None]:
        """Yield `fn(item)` in order, with up to `depth()` items begun and not yet yielded.

        An error is raised in its item's turn. With `pace`, threads are used only while that proves faster, for the
        `batches` in each result. When the generator ends, is closed or is dropped, so are the threads.
        """
        items, turn, one_at_a_time, pace = iter(items), threading.Lock(), threading.Lock(), pace or Pace(trial=False)
        self._useful = lambda: 0 if pace.threaded and pace.single else pace.width
        boxes: SimpleQueue[SimpleQueue[tuple[Any, BaseException | None]]] = SimpleQueue()
        pending, usable = 0, self._usable()

        def job(delay: float) -> None:
            box: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
            try:
                if delay:
                    sleep(delay)
                with one_at_a_time if pace.single else contextlib.nullcontext():
                    with turn:
                        boxes.put(box)
                        item = _END if self.closed else next(items, _END)
                    box.put((_END if item is _END else fn(item), None))  # type: ignore[arg-type]
            except BaseException as error:
                box.put((None, error))

        def top_up(delay: float = 0.0) -> None:
            nonlocal pending
            for _ in range(depth() - pending if usable and pace.threaded else 0):
                pending += 1
                self.submit(functools.partial(job, delay))

        try:
            while True:
                top_up()
                asked, threaded = perf_counter(), pending > 0
                if threaded:
                    result, pending = _opened(boxes.get().get()), pending - 1
                else:
                    item = next(items, _END)
                    result = _END if item is _END else fn(item)  # type: ignore[arg-type]
                if result is _END:
                    return
                count = batches(result)
                pace.turn(asked, threaded, pending, count)
                if threaded or count == 1:  # a group that was read inline may fill the whole allowance
                    top_up(pace.delay(perf_counter() - asked) if threaded else 0.0)
                yield result
        finally:
            self.close()
            if (close := getattr(items, "close", None)) and turn.acquire(blocking=False):
                close()  # a generator of items may hold files
                turn.release()


class _SharedWork:
    """Items that several threads take in order, until one fails. Those that have `results` are done."""

    def __init__(self, threads: Threads, fn: Callable[[Any], Any], items: Sequence[Any], results: list[Any]) -> None:
        self._threads, self._fn, self._items = threads, fn, items
        self._indices = iter(range(len(results), len(items)))
        self._results, self._errors = results + [None] * (len(items) - len(results)), dict[int, BaseException]()

    def work(self) -> Iterator[int]:
        """Before each item, yield how many come after it."""
        while not self._errors and (index := next(self._indices, None)) is not None:
            yield len(self._items) - index - 1
            try:
                if self._threads.closed:
                    raise RuntimeError("The iterator that asked for this work was closed.")
                self._results[index] = self._fn(self._items[index])
            except BaseException as error:
                self._errors[index] = error
                if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                    raise

    def help(self, mine: threading.Lock) -> None:
        if mine.acquire(blocking=False):
            for _ in self.work():
                pass
            mine.release()

    def finish(self) -> list[Any]:
        try:
            return _opened((self._results, self._errors[min(self._errors)] if self._errors else None))
        finally:  # a helper that was turned away may stay in the queue for a while
            self.__dict__.clear()


def _opened[R](box: tuple[R, BaseException | None]) -> R:
    try:
        if box[1] is not None:
            raise box[1]
        return box[0]
    finally:
        del box  # or the error's traceback and this frame keep each other alive


def parallel[T, R](fn: Callable[[T], R], items: Sequence[T], count: int = CORES) -> list[R]:
    """`[fn(item) for item in items]` on threads, for slow work that no iterator asked for."""
    with Threads(count) as threads:
        return threads.map(fn, items, slow=True)


@atexit.register
def _close_all() -> None:
    """A daemon thread that is still inside C++ when Python ends can abort the process."""
    pools, deadline = list(_running), monotonic() + 1
    for patience in 0, 1:
        for pool in pools:
            pool.close(patience * (deadline - monotonic()))
