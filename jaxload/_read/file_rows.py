"""One row for each file."""

import io
import mmap
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxload._buffers import empty
from jaxload._read.files import Storage, is_url, shown
from jaxload._read.npy import Header, native, read_header
from jaxload._read.rows import Rows, Stacker, read_each
from jaxload._read.source import Source, objects, raw


def from_files(
    files: Any, read: Callable[[Any], Any] | None = None, *, storage_options: dict[str, Any] | None = None
) -> Source:
    """Make each file a row: its bytes, or what `read(path)` returns for its path or URL.

    Examples:
        >>> _ = pathlib.Path("a.txt").write_text("hello")
        >>> jaxload.from_files(["a.txt"])[0]
        b'hello'
    """
    storage = Storage(storage_options)
    paths = storage.paths(files)
    reader = read or (lambda path: storage.at(path).read(path))

    def read_all(ids: list[int]) -> list[Any]:
        return storage.each(lambda row: read_each(reader, [paths[row]], lambda _: shown(paths[row]))[0], ids)

    stack = Stacker("Make read return rows of one shape, or read bytes and decode them in host_transform.")
    return Rows(len(paths), read_all, lambda row: shown(paths[row]), stack)


class NpyFiles(Source):
    def __init__(self, storage: Storage, paths: list[str], ragged: bool, direct: bool) -> None:
        self.storage, self.paths, self.ragged, self.direct = storage, paths, ragged, direct
        self.local = not any(map(is_url, paths))
        if direct and not (self.local and hasattr(os, "O_DIRECT")):
            raise ValueError("direct=True needs local files on Linux. Leave it out.")
        self.bulk = self.local and not ragged
        data = self._bytes(paths[0])
        self.first = _header(data, paths[0])
        self.prefix = bytes(data[: self.first.offset])
        self.like = native(np.empty((0, *self.first.shape), self.first.dtype))

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, rows: np.ndarray) -> np.ndarray:
        paths = [self.paths[row] for row in rows.tolist()]
        if self.ragged:
            return objects(self.storage.each(self._load, paths))
        result = empty((len(paths), *self.first.shape), self.like.dtype)
        plain = self.local and not self.direct and not self.first.fortran and self.first.dtype.isnative
        left = self._read_into(result, paths) if plain and result.size else range(len(paths))
        for index, array in zip(left, self.storage.each(self._load, [paths[index] for index in left])):
            result[index] = array
        return result

    def _read_into(self, result: np.ndarray, paths: list[str]) -> list[int]:
        """Read files straight into their rows, and say which have another header than the first and need parsing."""
        memory, size = raw(result), result[:1].nbytes
        header, left = bytearray(len(self.prefix)), []
        for index, path in enumerate(paths):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                count = os.readv(descriptor, (header, memory[index * size : (index + 1) * size]))
            finally:
                os.close(descriptor)
            if count != len(header) + size or header != self.prefix:
                left.append(index)
        return left

    def _load(self, path: str) -> np.ndarray:
        data = self._bytes(path)
        usual = len(data) >= self.first.end and data[: len(self.prefix)] == self.prefix
        array = native((self.first if usual else _header(data, path)).view(data))
        shapes_agree = array.ndim == len(self.first.shape) if self.ragged else array.shape == self.first.shape
        if array.dtype != self.like.dtype or not shapes_agree:
            raise ValueError(
                f"{shown(path)} holds {array.dtype}{list(array.shape)}, but {shown(self.paths[0])} holds "
                f"{self.like.dtype}{list(self.first.shape)}. Files need one dtype and rank; for sizes that differ, "
                "pass ragged=True."
            )
        return array

    def _bytes(self, path: str) -> Any:
        return _read_direct(path) if self.direct else self.storage.at(path).read(path)


def _header(data: Any, path: str) -> Header:
    return read_header(io.BytesIO(data[: 2**20 + 12]), len(data), shown(path))


def _read_direct(path: str) -> memoryview:
    """O_DIRECT wants the buffer, the offset and the length aligned, so read whole pages into whole pages."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    try:
        size, done = os.fstat(descriptor).st_size, 0
        memory = np.empty((size // mmap.PAGESIZE + 2) * mmap.PAGESIZE, np.uint8)
        pages = memory[-memory.ctypes.data % mmap.PAGESIZE :][: len(memory) - mmap.PAGESIZE].data
        while done < size and (count := os.readv(descriptor, [pages[done:]])):
            done += count
        return pages[:done]
    finally:
        os.close(descriptor)


def from_npy_files(
    files: Any, *, ragged: bool = False, direct: bool = False, storage_options: dict[str, Any] | None = None
) -> Source:
    """Make each `.npy` file a row. `ragged` lets their sizes differ; `direct` bypasses the page cache.

    Examples:
        >>> for index in range(3):
        ...     np.save(f"row{index}.npy", np.full(2, index))
        >>> jaxload.from_npy_files("row*.npy")[[2, 0]]
        array([[2, 2],
               [0, 0]])
    """
    storage = Storage(storage_options)
    return NpyFiles(storage, storage.paths(files, (".npy",)), ragged, direct)
