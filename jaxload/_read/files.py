"""Finding files and getting at their bytes."""

import contextlib
import glob
import importlib
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, TypeVar

import numpy as np

from jaxload._checks import optional
from jaxload._read.source import raw
from jaxload._threads import parallel

T = TypeVar("T")

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": _ZSTD, ".zstd": _ZSTD}
_LITTER = {"__MACOSX", "_SUCCESS", "_temporary", "_delta_log", "Thumbs.db", "desktop.ini", "__pycache__"}
_mapped: "weakref.WeakSet[File]" = weakref.WeakSet()


class File:
    """A local file, as it was when first seen."""

    remote = False

    def __init__(self, path: str) -> None:
        self.path = self.name = path
        self._first = self._stamp()

    @property
    def size(self) -> int:
        return self._first[0]

    def _stamp(self) -> tuple[Any, ...]:
        status = os.stat(self.path)
        return status.st_size, status.st_mtime_ns, status.st_ino

    def check(self) -> None:
        if self._stamp() != self._first:
            raise OSError(f"{self.name} has changed since it was opened. Make the source again to read the new file.")

    def open(self, buffer_size: int = 2**13) -> IO[bytes]:
        self.check()
        return open(self.path, "rb", buffer_size)

    def read(self, start: int, stop: int) -> bytes:
        with self.open() as stream:
            stream.seek(start)
            return stream.read(stop - start)

    def map(self) -> np.ndarray:
        """The file's bytes. Each map holds a descriptor, so only some are kept for next time."""
        if "_map" in self.__dict__:
            return self._map
        with self.open() as stream:
            memory = map_stream(stream)
        if len(_mapped) < os.sysconf("SC_OPEN_MAX") // 4 and len(_mapped) < 4096:
            self._map: np.ndarray = memory
            _mapped.add(self)
        return memory

    @property
    def compressed(self) -> bool:
        return os.path.splitext(self.name)[1].lower() in COMPRESSED

    @contextlib.contextmanager
    def contents(self) -> Iterator[IO[bytes]]:
        """The file, decompressed if its name says so."""
        with self.open(2**22 if self.remote else 2**16) as stream:
            if self.compressed:
                module = COMPRESSED[os.path.splitext(self.name)[1].lower()]
                codec = optional(module, "zstd") if module == _ZSTD else importlib.import_module(module)
                with blaming(self.name), codec.open(stream) as plain:
                    yield plain
            else:
                yield stream
        self.check()


class Scratch(File):
    """A private temporary file. It has no path, so nothing can change it and no crash leaves it behind."""

    def __init__(self) -> None:
        self.name, self.stream = "a temporary file", tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._end, self._lock, self._map = 0, threading.Lock(), np.zeros(0, np.uint8)
        weakref.finalize(self, self.stream.close)

    @property
    def size(self) -> int:
        return self._end

    def check(self) -> None:
        pass

    def reserve(self, size: int) -> int:
        """Add room, aligned for any dtype, and say where it starts. It takes no disk until it is written."""
        with self._lock:
            start = -(-self._end // 16) * 16
            self._end = self.stream.truncate(start + size)
        return start

    def write(self, values: Any, start: int | None = None) -> int:
        """Write bytes or an array at `start`, or in new room, and say where."""
        data, done = memoryview(values) if isinstance(values, bytes) else raw(values), 0
        try:
            start = self.reserve(len(data)) if start is None else start
            while done < len(data):
                done += os.pwrite(self.stream.fileno(), data[done:], start + done)
        except OSError as error:
            error.add_note(f"jaxload was writing to {tempfile.gettempdir()}. Set TMPDIR to a disk with room.")
            raise
        return start

    def copy(self, stream: IO[bytes], size: int) -> int:
        """Write the next `size` bytes of `stream` in new room, and say where."""
        start = self.reserve(size)
        for done in range(0, size, 2**22):
            if len(data := stream.read(min(2**22, size - done))) < min(2**22, size - done):
                raise EOFError("it ends early")
            self.write(data, start + done)
        return start

    def read(self, start: int, stop: int) -> bytes:
        return os.pread(self.stream.fileno(), stop - start, start)

    def map(self) -> np.ndarray:
        if len(self._map) < self._end:
            self._map = map_stream(self.stream)
        return self._map


def map_stream(stream: IO[bytes]) -> np.ndarray:
    if not os.fstat(stream.fileno()).st_size:
        return np.zeros(0, np.uint8)
    return np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Put a file's name into the errors of a library that reads it."""
    try:
        yield
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        if name in str(error):
            raise
        if isinstance(error, OSError) and error.errno:  # the system's fault, not the file's
            error.add_note(f"Raised while reading {name}.")
            raise
        raise ValueError(f"{name} cannot be read: {str(error).rstrip('.')}. Repair or remove the file.") from error


class Disk:
    """The local file system. `Remote` has the same methods for URLs."""

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def walk(self, folder: str) -> list[str]:
        """The files below `folder`, relative to it."""
        found = []
        for parent, folders, names in os.walk(folder, onerror=_unless_absent, followlinks=True):
            folders[:] = [name for name in folders if not is_litter(name)]
            relative = os.path.join(parent, "")[len(os.path.join(folder, "")) :]
            found += [relative + name for name in names]
        return found

    def glob(self, pattern: str) -> list[str]:
        root = os.path.dirname(pattern)
        while not os.path.isdir(root):  # a folder that exists is no pattern, whatever its name holds
            root = os.path.dirname(root)
        found = glob.glob(glob.escape(root) + pattern[len(root) :], recursive=True)
        return [path for path in found if not os.path.isdir(path)]

    def file(self, path: str) -> File:
        return File(path)

    def read(self, path: str) -> bytes:
        with open(path, "rb", buffering=0) as stream:
            return stream.read()


def _unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def is_litter(name: str) -> bool:
    return name.startswith(".") or name in _LITTER


def is_url(path: str) -> bool:
    return "://" in path


def shown(path: str) -> str:
    """A path for messages, without a URL's password or signature."""
    if not is_url(path):
        return path
    scheme, rest = path.split("://", 1)
    host, slash, rest = rest.partition("/")
    rest = host.rpartition("@")[2] + slash + rest
    return f"{scheme}://{rest.partition('?')[0] if scheme.startswith('http') else rest}"


class Storage:
    """Paths and URLs alike."""

    def __init__(self, options: dict[str, Any] | None) -> None:
        self.options, self.any_remote = options or {}, False

    def at(self, path: str) -> Disk:
        return importlib.import_module("jaxload._read.remote").Remote(self.options) if is_url(path) else Disk()

    def below(self, folder: str, suffixes: Sequence[str] | None) -> list[str]:
        """The sorted files in a folder and its subfolders, relative to it."""
        names = [name for name in self.at(folder).walk(folder) if not any(map(is_litter, name.split("/")))]
        return sorted(name for name in names if suffixes is None or name.lower().endswith(tuple(suffixes)))

    def paths(self, files: Any, suffixes: Sequence[str] | None = None, one_kind: bool = False) -> list[str]:
        """The files that a path, folder, glob or list stands for. `suffixes` chooses among a folder's files.

        A format without a suffix of its own asks for `one_kind`, so that no index or README is taken for data.
        """
        if not isinstance(files, str | os.PathLike):
            if isinstance(files, set | frozenset | bytes) or not hasattr(files, "__iter__"):
                raise TypeError(f"files must be a path, a folder, a glob or a list of paths, not {files!r:.80}.")
            found = []
            for path in map(normal, files):  # a long list of URLs must not cost a request each
                self.any_remote |= is_url(path)
                plain = is_url(path) and "*" not in path and not path.endswith("/")
                found += [path] if plain else self.paths(path, suffixes, one_kind)
            if not found:
                raise ValueError("files is an empty list. Pass at least one file.")
            return found
        path = normal(files)
        self.any_remote |= is_url(path)
        if self.at(path).is_file(path):
            return [path]
        found = [f"{path.rstrip('/')}/{name}" for name in self.below(path, suffixes)]
        named = set(path.split("/"))
        found = found or sorted(
            p for p in self.at(path).glob(path) if not any(map(is_litter, set(p.split("/")) - named))
        )
        if not found:
            kinds = f" A folder's files must end in one of {list(suffixes)}." if suffixes else ""
            raise FileNotFoundError(f"No file is at, in or matched by {shown(path)}. Check the path.{kinds}")
        if one_kind and len(examples := {_kind(each): os.path.basename(shown(each)) for each in found}) > 1:
            raise ValueError(
                f"{shown(path)} has files of several kinds, such as {' and '.join(list(examples.values())[:2])}. "
                "Choose the data with a glob that ends in its suffix, or list the files."
            )
        return found

    def files(self, files: Any, suffixes: Sequence[str] | None = None) -> list[File]:
        return self.each(lambda path: self.at(path).file(path), self.paths(files, suffixes, one_kind=not suffixes))

    def each(self, fn: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """`fn` of each item: many at once if any path is remote, since then it is waiting that takes the time."""
        return parallel(fn, items, 32 if self.any_remote else 1)


def _kind(path: str) -> str:
    """A file's suffix, apart from compression and numbering."""
    stem, suffix = os.path.splitext(path.lower())
    suffix = os.path.splitext(stem)[1] if suffix in COMPRESSED else suffix
    return suffix if suffix[1:].isalpha() else ""


def normal(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"A path must be a string or a Path, not {path!r:.80}.")
    text = str(path) if is_url(str(path)) else os.fspath(path)
    text = text.removeprefix("file://")
    return text if is_url(text) else os.path.join(os.getcwd(), os.path.expanduser(text))
