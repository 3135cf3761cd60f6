"""A file as it was when first seen, and local ones in particular."""

import abc
import collections
import contextlib
import hashlib
import importlib
import io
import mmap
import os
import shutil
import tempfile
import time
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from jaxload._faults import DamagedFile, StorageError, blaming
from jaxload._process import per_process, process_wide
from jaxload._storage.streams import FETCH_BYTES
from jaxload._threads import WAITING_THREADS, parallel

_ZSTD = "compression.zstd"
CODECS = {".gz": "gzip", ".gzip": "gzip", ".tgz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": _ZSTD, ".zstd": _ZSTD}
SIGNATURES = {b"\x1f\x8b\x08": "gzip", b"BZh91AY&SY": "bz2", b"\xfd7zXZ\0": "lzma", b"\x28\xb5\x2f\xfd": _ZSTD}
_FILES_AHEAD = 24
_CLOCK_TICK = 0.02  # seconds within which two writes may get one time stamp

_mapped = process_wide(lambda: weakref.WeakSet["LocalFile"]())


class File(abc.ABC):
    """One version of a file.

    Attributes:
        path: Its path or URL.
        name: The same for messages, without secrets.
        size: Its bytes, as stored.
        version: Plain values that change when its contents do, or None if the storage has none.
    """

    path: str
    name: str
    size: int
    version: Any
    remote = False
    seekable = True

    @abc.abstractmethod
    def check(self) -> None:
        """Raise if the file has changed."""

    @abc.abstractmethod
    def open(self, buffer_size: int = 2**13, through: bool = False) -> IO[bytes]:
        """A remote file that will be read `through` is fetched in large pieces, and ahead."""

    def read(self, start: int, stop: int) -> bytes:
        with self.open() as stream:
            stream.seek(start)
            return stream.read(stop - start)

    @contextlib.contextmanager
    def contents(self) -> Iterator[IO[bytes]]:
        """A stream for reading from start to end, which names the file in errors."""
        with blaming(self.name), self.open(2**16, through=True) as stream:
            yield stream
        self.check()

    def begun(self) -> "File":
        """This file, for reading through soon. A small remote one is on its way from now."""
        return self

    def settle(self) -> None:  # noqa: B027
        """Wait until any further write would change `version`, before something is remembered by it."""

    def digest(self) -> str:
        """A hash of the bytes."""
        self.settle()
        with self.contents() as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore

    def unpacked(self) -> "File":
        """This file decompressed, if its name says that it is compressed."""
        return self.as_coded(CODECS.get(os.path.splitext(self.name)[1].lower()))

    def as_coded(self, codec: str | None) -> "File":
        """This file decompressed by the module `codec`, if any."""
        return Packed(self, codec=codec) if codec else self

    def changed(self) -> StorageError:
        return StorageError(f"{self.name} has changed since it was opened. Make the source again to read the new file.")


def codec_of(head: bytes) -> str | None:
    """The module that decompresses a file that begins with `head`."""
    head = b"BZh9" + head[4:] if head.startswith(b"BZh") else head  # the digit is the level
    return next((codec for signature, codec in SIGNATURES.items() if head.startswith(signature)), None)


class LocalFile(File):
    """A file on this machine. If it is `immutable`, its name fixes its contents, and only its size is watched."""

    def __init__(self, path: str, immutable: bool = False) -> None:
        self.path = self.name = path
        status = os.stat(path)
        self.size, self._immutable = status.st_size, immutable
        self.version = status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns

    def check(self) -> None:
        try:
            status = os.stat(self.path)
        except FileNotFoundError as error:
            cause = "Its cache may have been built again. " * self._immutable
            error.add_note(f"It was there when it was opened. {cause}Make the source again.")
            raise
        if status.st_size != self.size or not (
            self._immutable or (status.st_mtime_ns, status.st_ino) == self.version[1:3]
        ):
            raise self.changed()

    def settle(self) -> None:
        if 0 < (wait := self.version[3] / 1e9 + _CLOCK_TICK - time.time()) <= _CLOCK_TICK:
            time.sleep(wait)

    def open(self, buffer_size: int = 2**13, through: bool = False) -> IO[bytes]:
        self.check()
        return open(self.path, "rb", buffer_size)

    @per_process
    def _kept_map(self) -> list[np.ndarray]:
        return []

    def kept_map(self) -> np.ndarray | None:
        """The file's bytes. Each map holds a descriptor, so this gives None once the process has its share."""
        kept = self._kept_map
        if not kept and len(_mapped()) < min(os.sysconf("SC_OPEN_MAX") // 4, 16_384):
            kept.append(self.map())
            _mapped().add(self)
        return kept[0] if kept else None

    def map(self) -> np.ndarray:
        with self.open(0) as stream:
            return map_stream(stream)


def map_stream(stream: IO[bytes]) -> np.ndarray:
    if not os.fstat(stream.fileno()).st_size:
        return np.zeros(0, np.uint8)
    return np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def write_at(descriptor: int, data: memoryview, start: int) -> None:
    """`os.pwrite`, which may take several calls."""
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], start + done)


def for_each_file[T](fn: Callable[[File], T], files: Sequence[File]) -> list[T]:
    """`fn(file)` for each. Remote ones wait at the same time."""
    return parallel(fn, files, WAITING_THREADS * any(file.remote for file in files))


def begun_early(files: Iterable[File]) -> Iterator[File]:
    """Files that are read one after another. The next few small ones are fetched meanwhile."""
    waiting = collections.deque[File]()
    for file in files:
        waiting.append(file.begun())
        while len(waiting) > _FILES_AHEAD or sum(each.size for each in waiting) > 2 * FETCH_BYTES:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()


def local_copy(file: File) -> np.ndarray:
    """A file's bytes, mapped from temporary disk."""
    with file.contents() as stream, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy, 2**22)
        copy.flush()
        return map_stream(copy)


class Packed(File):
    """What comes out of a compressed file, or out of a `member` of a zip archive. It is read from its start."""

    seekable = False

    def __init__(self, file: File, codec: str | None = None, member: str | None = None) -> None:
        self.file, self._codec, self._member = file, codec, member
        self.path, self.size, self.version, self.remote = file.path, file.size, file.version, file.remote
        self.name = file.name if member is None else f"{file.name} ({member})"
        if not file.size:
            raise DamagedFile(f"{file.name} has no bytes, so it is no compressed file. Copy it again, or remove it.")

    def check(self) -> None:
        self.file.check()

    def settle(self) -> None:
        self.file.settle()

    def digest(self) -> str:
        return self.file.digest()

    def open(self, buffer_size: int = 2**13, through: bool = False) -> IO[bytes]:
        stream = self.file.open(buffer_size, through)
        if self._codec is None:
            return _Closing(zipfile.ZipFile(stream).open(str(self._member)), stream)
        return _Closing(importlib.import_module(self._codec).open(stream), stream)


class _Closing(io.BufferedReader):
    """A decompressing stream that closes the stream beneath it."""

    def __init__(self, outer: Any, beneath: IO[bytes]) -> None:
        super().__init__(outer)
        self._beneath = beneath

    def close(self) -> None:
        with self._beneath:
            super().close()
