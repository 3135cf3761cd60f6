"""One `.npy` file for each row."""

import functools
import io
import mmap
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxload._arrays import objects, raw
from jaxload._buffers import empty
from jaxload._formats.files import FilePaths
from jaxload._formats.npy import Header, read_header
from jaxload._hints import Hints
from jaxload._source.source import Source
from jaxload._source.spec import PROBES, LeafSpec, ragged_spec
from jaxload._storage.listing import Listing, Storage
from jaxload._storage.paths import Paths, shown


class NpyFiles(FilePaths):
    """Each file's array. The first file that can be read fixes the dtype and shape."""

    def __init__(self, storage: Storage, listing: Listing, ragged: bool, direct: bool) -> None:
        super().__init__(storage, listing)
        if direct and (self.remote or not hasattr(os, "O_DIRECT")):
            raise ValueError("direct=True needs local files on Linux. Leave it out.")
        self._ragged, self._direct, errors = ragged, direct, []
        for self._first_path in listing.paths[:PROBES]:
            try:
                (data,) = self._bytes([self._first_path])
                self._first = _header(data, self._first_path)
                self._prefix = bytes(data[: self._first.offset])
                return
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    @functools.cached_property
    def spec(self) -> LeafSpec:  # type: ignore[override]
        first = self._first
        return (
            ragged_spec(first.native, first.shape[1:])
            if self._ragged and first.shape
            else LeafSpec(first.shape, first.native)
        )

    def read(self, rows: np.ndarray, hints: Hints) -> np.ndarray:
        paths, first = self.paths_of(rows), self._first
        if self.spec.ragged:
            return objects([array.copy() for array in self._load(paths)])
        result = empty((len(paths), *first.shape), first.native)
        plain = not (self.remote or self._direct or first.fortran) and first.dtype.isnative
        left = self._read_into(result, paths) if plain and result.size else range(len(paths))
        for index, array in zip(left, self._load([paths[index] for index in left])):
            result[index] = array
        return result

    def _read_into(self, result: np.ndarray, paths: list[str]) -> list[int]:
        """Read files straight into their rows, and say which are not laid out as the first is, and need parsing."""
        memory, size = raw(result), result[:1].nbytes
        header, beyond, left = bytearray(len(self._prefix)), bytearray(1), []
        for index, path in enumerate(paths):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                count = os.readv(descriptor, (header, memory[index * size : (index + 1) * size], beyond))
            finally:
                os.close(descriptor)
            if count != len(header) + size or header != self._prefix:
                left.append(index)
        return left

    def _load(self, paths: Sequence[str]) -> list[np.ndarray]:
        first, arrays = self._first, []
        for path, data in zip(paths, self._bytes(paths)):
            header = first if len(data) == first.end and data[: first.offset] == self._prefix else _header(data, path)
            shapes_agree = len(header.shape) == len(first.shape) if self._ragged else header.shape == first.shape
            if header.native != first.native or not shapes_agree:
                raise ValueError(
                    f"{shown(path)} holds {header.native}{list(header.shape)}, but {shown(self._first_path)} holds "
                    f"{first.native}{list(first.shape)}. Files need one dtype and rank; for sizes that differ, "
                    "pass ragged=True."
                )
            arrays.append(header.view(data).astype(first.native, copy=False))
        return arrays

    def _bytes(self, paths: Sequence[str]) -> Sequence[Any]:
        return list(map(_read_direct, paths)) if self._direct else self.storage.read_all(paths)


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
    files: Paths, *, ragged: bool = False, direct: bool = False, storage_options: dict[str, Any] | None = None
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
    return NpyFiles(storage, storage.list(files, (".npy",)), ragged, direct)
