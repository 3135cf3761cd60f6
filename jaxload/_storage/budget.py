"""The memory and temporary disk that all sources of a process share, for what they have fetched or decoded."""

import collections
import errno
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from typing import Any

import numpy as np

from jaxload._arrays import raw
from jaxload._process import process_wide
from jaxload._storage.files import write_at

_LARGEST_FILE = 2**40  # offsets are not used twice, so the temporary file is begun anew beyond this


def memory_budget() -> int:
    return _from_environment("JAXLOAD_MEMORY_BYTES", 256 * 2**20)


def disk_budget() -> int:
    return _from_environment("JAXLOAD_DISK_BYTES", _shared().half_of_disk)


def disk_left() -> int:
    return disk_budget() - sum(list(_shared().charges.values()))


def _from_environment(name: str, default: int) -> int:
    try:
        return int(float(os.environ.get(name, default)))
    except ValueError:
        raise ValueError(f"{name} must be a number of bytes, such as 2e9, not {os.environ[name]!r}.") from None


class _Shared:
    """What is counted for the whole process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.half_of_disk = shutil.disk_usage(tempfile.gettempdir()).free // 2
        self.kept: collections.OrderedDict[weakref.ref[Slot], int] = collections.OrderedDict()  # the oldest first
        self.kept_bytes = 0
        self.file: Any = lambda: None  # a weak reference
        self.charges: dict[int, int] = {}  # bytes of temporary disk, by the id of each `Scratch`


_shared = process_wide(_Shared)


class Slot:
    """A place for one value that may be dropped when memory is short. Hold `lock` to fill it only once."""

    def __init__(self) -> None:
        self.value: Any = None
        self.lock = threading.Lock()
        self._sweep, self._uses = None, 0

    def count(self, sweep: Any, uses: int = 1) -> int:
        """Add to the uses in this pass over the data, and give their number."""
        self._sweep, self._uses = sweep, self._uses * (sweep == self._sweep) + uses
        return self._uses

    def keep(self, value: Any, size: int, least_budget: int = 0) -> None:
        """Hold `value` as the latest used, and drop the oldest of the process while they exceed the budget."""
        shared, budget = _shared(), max(memory_budget(), least_budget)
        with shared.lock:
            self.value, mine = value, weakref.ref(self)
            shared.kept_bytes += size - shared.kept.pop(mine, 0)
            if value is not None:
                shared.kept[mine] = size
            while shared.kept_bytes > budget and len(shared.kept) > 2:
                oldest, size = shared.kept.popitem(last=False)
                shared.kept_bytes -= size
                if slot := oldest():
                    slot.value = None

    def drop(self) -> None:
        self.keep(None, 0)


class _TemporaryFile:
    """A sparse file without a name, so that nothing can change it and no crash leaves it behind."""

    def __init__(self) -> None:
        self.stream, self.end = tempfile.TemporaryFile(buffering=0), 0  # noqa: SIM115
        self.map: Any = b""
        weakref.finalize(self, self.stream.close)

    def reserve(self, size: int) -> int:
        start, end = self.end, self.end + _whole_pages(max(1, size))
        if end > len(self.map):
            self.stream.truncate(room := end + min(end, 2**34))
            self.map = mmap.mmap(self.stream.fileno(), room)
        self.end = end
        return start

    def free(self, regions: list[tuple[int, int]], owner: int) -> None:
        if os.getpid() == owner and hasattr(mmap, "MADV_REMOVE"):  # a forked child shares the file
            for start, size in regions:
                try:
                    self.map.madvise(mmap.MADV_REMOVE, start, _whole_pages(size))
                except OSError:  # then the space comes back when the file is closed
                    return


class Scratch:
    """One source's room in the temporary file of the process. It is given back when this object goes."""

    def __init__(self) -> None:
        shared = _shared()
        with shared.lock:
            if (file := shared.file()) is None or file.end > _LARGEST_FILE:
                shared.file = weakref.ref(file := _TemporaryFile())
        self._file: _TemporaryFile = file
        self._regions: list[tuple[int, int]] = []
        self._charges = shared.charges
        weakref.finalize(self, shared.charges.pop, id(self), 0).atexit = False
        weakref.finalize(self, file.free, self._regions, os.getpid()).atexit = False

    def afford(self, size: int) -> bool:
        """Count `size` more bytes against the budget, if they fit."""
        with _shared().lock:
            if fits := size <= disk_left():
                self._charges[id(self)] = self._charges.get(id(self), 0) + size
        return fits

    def reserve(self, size: int) -> int:
        """Add room, and say where it starts. It takes no disk until it is written."""
        with _shared().lock:
            start = self._file.reserve(size)
        self._regions.append((start, size))
        return start

    def write(self, array: np.ndarray, start: int | None = None) -> int:
        """Write an array at `start`, or in new room, and say where."""
        data = raw(array)
        try:
            start = self.reserve(len(data)) if start is None else start
            write_at(self._file.stream.fileno(), data, start)
        except OSError as error:
            remedy = "Raise `ulimit -n`" if error.errno == errno.EMFILE else "Set TMPDIR to a disk with room"
            error.add_note(f"jaxload was writing to {tempfile.gettempdir()}. {remedy}.")
            raise
        return start

    def memory(self) -> np.ndarray:
        """The whole file's bytes, as far as they have been reserved."""
        return np.frombuffer(self._file.map, np.uint8)


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
