"""Worker processes, as their parent sees them."""

import contextlib
import itertools
import os
import pickle
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from jaxload._checks import config, on_first_use
from jaxload._hints import Hints
from jaxload._process import process_wide
from jaxload._source.computed import codes_in
from jaxload._source.reader import Reader
from jaxload._threads import Threads
from jaxload._workers import worker
from jaxload._workers.shipping import cloudpickle, descriptors, pack, pack_code, rebuildable, shared_file, unpack

loky = on_first_use("loky.backend.context", "workers")

_GRACE_SECONDS = 3  # for a job that nobody wants any more, before its process is killed
_OFF_THE_ACCELERATORS = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
_ONE_THREAD = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "RAYON_NUM_THREADS",
)

_numbers = itertools.count()


class _Process:
    """One worker. Whoever holds `turn` may talk to it. It is started again if it has died."""

    def __init__(self) -> None:
        self.turn = threading.Lock()
        self.process: Any = None
        self.jobs: set[int] = set()

    def start(self) -> None:
        if self.process is not None and self.process.is_alive():
            return
        # loky spawns a fresh interpreter without running the user's script again, so that needs no guard.
        context, environment = loky.get_context("loky"), {name: os.environ.get(name, "1") for name in _ONE_THREAD}
        self.connection, theirs = context.Pipe()
        self.mailbox, self.jobs = shared_file(), set()
        options = {"env": environment | _OFF_THE_ACCELERATORS, "name": "jaxload", "daemon": True}
        self.process = context.Process(target=worker.serve, args=(theirs, os.getpid()), **options)
        self.process.start()
        theirs.close()
        descriptors.send_handle(self.connection, self.mailbox.fileno(), self.process.pid)

    def kill(self) -> int | None:
        process, self.process = self.process, None
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, 9) if process.is_alive() else None
        process.join(1)
        self.connection.close()
        self.mailbox.close()
        return process.exitcode

    def forget(self, wanted: set[int]) -> None:
        if self.process is not None and not self.jobs <= wanted:
            self.jobs &= wanted
            with contextlib.suppress(OSError):
                self.connection.send((self.jobs, None, None, None))


class _Pool:
    """The processes that have been started, which later iterators use again, and the jobs that are still wanted."""

    def __init__(self) -> None:
        self.processes: list[_Process] = []
        self.wanted: set[int] = set()
        self.lock = threading.Lock()

    def release(self, number: int) -> None:
        self.wanted.discard(number)
        for process in self.processes:
            if process.turn.acquire(blocking=False):  # one that is busy is told when it is done
                process.forget(self.wanted)
                process.turn.release()


_pool = process_wide(_Pool)


class Workers:
    """Runs `fn(argument, threads)` in `count` processes, each with `threads` threads.

    `fn` is pickled now, so the processes see it as it is now. `source` is the reader in it, whose code errors name.
    With `fetch_here`, this process reads `source`'s remote files for all of them, or each would fetch the same blocks.
    """

    def __init__(
        self, count: int, fn: Callable[[Any, Threads], Any], source: Any, threads: int = 0, fetch_here: bool = False
    ) -> None:
        pool, self._number, self._file = _pool(), next(_numbers), shared_file()
        weakref.finalize(self, self._file.close)
        self._at_home: list[Reader] = []
        readers = source.walk() if fetch_here else ()
        self._fetched = {each for each in readers if each.remote and not (each.computes or each.opens_files)}
        self._job = self._pickled(fn, source), os.getcwd(), list(sys.path), config.jax_enable_x64, threads
        self._home_threads = Threads.for_reading(any(each.remote for each in self._at_home))
        weakref.finalize(self, self._home_threads.close, 0).atexit = False
        self._idle, self._closed_at = queue.SimpleQueue[_Process](), float("inf")
        with pool.lock:
            pool.processes += [_Process() for _ in range(count - len(pool.processes))]
        for process in pool.processes[:count]:
            if process.turn.acquire(blocking=False):
                with contextlib.ExitStack() as stack:
                    stack.callback(process.turn.release)
                    process.start()
            self._idle.put(process)
        pool.wanted.add(self._number)
        self._release = weakref.finalize(self, pool.release, self._number)
        self._release.atexit = False

    def _stand_in(self, thing: Any) -> Any:
        if not (isinstance(thing, Reader) and (thing.stays_home or thing in self._fetched)):
            return None
        self._at_home.append(thing)
        return worker.Borrowed, (len(self._at_home) - 1, len(thing), thing.has_files)

    def _pickled(self, fn: Any, source: Any) -> Any:
        try:
            return pack_code(fn, self._file.fileno(), self._stand_in)
        except Exception as error:
            for code in [each.code for each in codes_in(source)] if isinstance(source, Reader) else [source]:
                try:
                    pack_code(code, self._file.fileno(), self._stand_in)
                except Exception:
                    raise TypeError(
                        f"workers need to pickle {getattr(code, '__qualname__', type(code).__qualname__)}, and cannot "
                        f"({error}). Have it open files and make locks at first use, or pass workers=0."
                    ) from error
            raise

    def close(self) -> None:
        self._closed_at = time.monotonic()
        self._home_threads.close()
        self._release()

    def call(self, argument: Any) -> Any:
        """Wait for a free process, and then for its result."""
        process = self._idle.get()
        try:
            with process.turn:
                if process.process is None:
                    process.start()
                try:
                    kind, reply = self._converse(process, argument)
                except (EOFError, ConnectionError):
                    code = process.kill()
                    raise ChildProcessError(
                        f"A worker process died with exit code {code}. If that is -9, it may have run out of memory. "
                        "To see a crash in your own process, pass workers=0."
                    ) from None
                except BaseException:  # it is in the middle of something, and no use to anyone else
                    process.kill()
                    raise
                result = unpack(reply, process.mailbox.fileno()) if kind == "done" else pickle.loads(reply)
                process.forget(_pool().wanted)
        finally:
            self._idle.put(process)
        if kind == "done":
            return result
        raise result

    def _converse(self, process: _Process, argument: Any) -> tuple[str, Any]:
        connection, mailbox, new = process.connection, process.mailbox.fileno(), self._number not in process.jobs
        process.jobs = process.jobs & _pool().wanted | {self._number}
        connection.send((process.jobs, self._number, self._job if new else None, pack(argument, mailbox)))
        if new:
            descriptors.send_handle(connection, self._file.fileno(), process.process.pid)
        while True:
            while not connection.poll(0.2):
                if not process.process.is_alive():  # a child of its own may hold the connection open
                    raise EOFError
                if time.monotonic() > self._closed_at + _GRACE_SECONDS and argument is not None:
                    raise RuntimeError("The iterator that asked for this work was closed.")
            kind, reply = connection.recv()
            if kind != "ask":
                return kind, reply
            number, method, arguments = reply
            try:
                given = (x._replace(threads=self._home_threads) if isinstance(x, Hints) else x for x in arguments)
                answer = False, pack(getattr(self._at_home[number], method)(*given), mailbox)
            except Exception as error:
                answer = True, cloudpickle.dumps(rebuildable(error))
            connection.send(answer)
