"""What runs in a worker process."""

import functools
import importlib
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from typing import Any

import numpy as np

from jaxload._arrays import Tree
from jaxload._checks import config
from jaxload._hints import Hints
from jaxload._source.reader import Reader
from jaxload._threads import Threads
from jaxload._workers.shipping import cloudpickle, descriptors, map_code, pack, rebuildable, unpack

_parent: dict[str, Any] = {}  # the connection to it, the file for batches, and a lock on both


def serve(connection: Any, parent: int) -> None:
    """Answer the parent until it goes. Each message names the jobs that are still wanted, and may bring a new one."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the parent's to handle
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    mailbox = descriptors.recv_handle(connection)
    _parent.update(connection=connection, mailbox=mailbox, turn=threading.Lock())
    jobs: dict[int, Any] = {}
    while True:
        try:
            wanted, number, new, argument = connection.recv()
        except (EOFError, ConnectionError):
            return
        jobs = {each: job for each, job in jobs.items() if each in wanted}
        if new:
            jobs[number] = _Job(descriptors.recv_handle(connection), *new)
        if number is not None:
            try:
                reply: Any = "done", pack(jobs[number].run(unpack(argument, mailbox)), mailbox)
            except BaseException as error:
                reply = "error", portable(error)
            connection.send(reply)


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


class _Job:
    """An iterator's function, unpickled at its first use, where an error can be reported."""

    def __init__(self, file: int, parcel: Any, folder: str, path: list[str], x64: bool, threads: int) -> None:
        self._parcel, self._file = parcel, open(file, "rb", buffering=0)  # noqa: SIM115
        self._folder, self._path, self._x64, self._threads = folder, path, x64, threads

    @functools.cached_property
    def _fn(self) -> Any:
        os.chdir(self._folder)
        sys.path[:] = self._path
        importlib.invalidate_caches()  # the user may have written a module since this process started
        return map_code(self._parcel, self._file.fileno())

    def run(self, argument: Any) -> Any:
        if config.jax_enable_x64 != self._x64:
            config.update("jax_enable_x64", self._x64)
        with Threads(self._threads) as threads:
            return self._fn(argument, threads)


def portable(error: BaseException) -> bytes:
    """`error`, pickled, with its traceback as a note."""
    story = "".join(traceback.format_exception(error)).rstrip()
    error.add_note(f"In the worker process:\n{story}")
    return cloudpickle.dumps(rebuildable(error))


class Borrowed(Reader):
    """Stands for a source that stays in the parent, which is asked for its rows."""

    returns_views = shares_objects = True  # a row that is asked for twice may come as one object

    def __init__(self, number: int, length: int, has_files: bool) -> None:
        self._number, self._length, self.has_files = number, length, has_files  # type: ignore[assignment]

    def _ask(self, method: str, *arguments: Any) -> Any:
        ours: dict[str, Any] = {"threads": None, "inputs": None}
        arguments = tuple(each._replace(**ours) if isinstance(each, Hints) else each for each in arguments)
        with _parent["turn"]:
            _parent["connection"].send(("ask", (self._number, method, arguments)))
            failed, answer = _parent["connection"].recv()
            if failed:
                raise pickle.loads(answer)
            return unpack(answer, _parent["mailbox"])

    def __len__(self) -> int:
        return self._length

    @functools.cached_property
    def spec(self) -> Tree:
        return self._ask("__getattribute__", "spec")

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        return self._ask("read", rows, hints)

    def runs(self, starts: np.ndarray, length: int, hints: Hints) -> Tree:
        return self._ask("runs", starts, length, hints)

    def origin(self, row: int) -> str:
        return self._ask("origin", row)

    @property
    def paths(self) -> list[str]:
        return self._ask("__getattribute__", "paths")
