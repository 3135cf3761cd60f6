"""Calls of ArrayRecord's own reader, which is built on Riegeli.

Riegeli keeps a thread of its own, and crashes in a child that a fork has robbed of it. So a process that was forked
after the library was loaded makes these calls in a fresh interpreter.
"""

import collections
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from typing import Any, NamedTuple

from jaxload._checks import on_first_use
from jaxload._faults import StorageError
from jaxload._process import process_wide

_MODULE = "array_record.python.array_record_module"
library = on_first_use(_MODULE, "array_record")

_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"

_idle = process_wide(lambda: collections.OrderedDict[Any, Any]())  # open readers, by file and thread
_inherited: list[bool] = []  # for each fork so far, whether the library was loaded before it
os.register_at_fork(after_in_child=lambda: _inherited.append(_MODULE in sys.modules))


class Found(NamedTuple):
    """A file's `total` of records, or None if it has none that can be read; and `records`, up to any `fault`."""

    total: int | None
    records: list[bytes]
    fault: str = ""


def read_records(path: str, version: Any, numbers: list[int]) -> Found:
    return _helper().ask(path, version, numbers) if any(_inherited) else _read_here(path, version, numbers)


def _read_here(path: str, version: Any, numbers: list[int]) -> Found:
    """Each thread has its own reader. Only so many stay open, since each holds a descriptor."""
    key, records = (path, version, threading.get_ident()), []
    if (reader := _idle().pop(key, None)) is None:
        reader = library.ArrayRecordReader(path, _OPTIONS, file_reader_buffer_size=2**12)
    if not reader.ok():
        return Found(None, [])
    total = reader.num_records()
    try:
        for number in numbers:  # asking for a list of them takes twice as long
            reader.seek(number)
            records.append(reader.read())
    except (RuntimeError, IndexError) as error:
        return Found(total, records, str(error))
    _idle()[key] = reader
    if len(_idle()) > os.sysconf("SC_OPEN_MAX") // 8:
        _idle().popitem(last=False)
    return Found(total, records)


class _Helper:
    """The fresh interpreter. It ends when this process does, since its input is then closed."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._process: Any = None

    def ask(self, *arguments: Any) -> Found:
        with self._turn:
            process, self._process = self._process or self._started(), None  # one that is interrupted is not used again
            try:
                pickle.dump(arguments, process.stdin)
                process.stdin.flush()
                found = pickle.load(process.stdout)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                raise StorageError(f"The process that reads {arguments[0]} died with code {process.wait()}.") from None
            self._process = process
            return found

    def _started(self) -> Any:
        code = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as this; this.serve()"
        return subprocess.Popen([sys.executable, "-c", code, *sys.path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


_helper = process_wide(_Helper)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(_read_here(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.flush()
