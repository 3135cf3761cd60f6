"""Arrays in files: `.npy`, `.npz` and raw tokens."""

import functools
import io
import math
import struct
import zipfile
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np

from jaxload._buffers import cast
from jaxload._read.chunked import CHUNK_BYTES, Chunked
from jaxload._read.data import Data, Dense, Guarded
from jaxload._read.files import File, Scratch, Storage, blaming
from jaxload._read.source import Source
from jaxload._read.views import Mapped, joined

MAGIC = np.lib.format.MAGIC_PREFIX
_LONGEST_HEADER = 2**20


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    offset: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def view(self, memory: Any) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, memory, self.offset, order="F" if self.fortran else "C")


def read_header(stream: IO[bytes], stop: int, name: str) -> Header:
    """The header at the stream's position, checked against `stop`, where the bytes end."""
    with blaming(name):
        version = np.lib.format.read_magic(stream)
        length = int.from_bytes(stream.read(2 if version == (1, 0) else 4), "little")
        if version not in ((1, 0), (2, 0), (3, 0)) or length > _LONGEST_HEADER:
            raise ValueError(f"its header claims version {version} and {length} bytes")
        # NumPy has no public reader for version 3, which is version 2 in UTF-8.
        text = (
            stream.read(length).decode("utf-8" if version == (3, 0) else "latin-1").encode("ascii", "backslashreplace")
        )
        fields = np.lib.format.read_array_header_2_0(io.BytesIO(struct.pack("<I", len(text)) + text), len(text))
    header = Header(*fields, stream.tell())
    if header.dtype.hasobject:
        raise ValueError(f"{name} holds pickled objects, which jaxload never loads. Save arrays of numbers or strings.")
    if header.end > stop or min(header.shape, default=0) < 0:
        raise ValueError(
            f"{name} is cut short or damaged: {header.dtype}{list(header.shape)} needs {header.end - header.offset} "
            f"bytes, and it has {stop - header.offset}. Write or copy it again."
        )
    return header


def native(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _array(file: File, header: Header, name: str) -> Source:
    if not header.shape:
        raise ValueError(f"{name} holds one value, not rows. Save arrays with at least one axis.")
    mapped = Guarded(file, header.shape[0], lambda: Dense(header.view(file.map())))
    source = _remote(file, header) if file.remote else mapped
    return source if header.dtype.isnative else Mapped(source, native)


def _remote(file: File, header: Header) -> Source:
    n, row = header.shape[0], header.shape[1:]
    row_bytes = math.prod(row) * header.dtype.itemsize
    step = max(1, CHUNK_BYTES // max(1, row_bytes))
    sizes = [min(step, n - start) for start in range(0, n, step)]

    def load(index: int) -> np.ndarray:
        start = header.offset + index * step * row_bytes
        data = file.read(start, start + sizes[index] * row_bytes)
        file.check()
        return np.ndarray((sizes[index], *row), header.dtype, data)

    return Chunked(sizes, load, np.empty((0, *row), header.dtype))


def _open(file: File, scratch: Callable[[], Scratch]) -> Source:
    def opened(stream: IO[bytes], size: int, name: str, start: int | None) -> Source:
        """The array in `stream`, whose bytes lie at `start` in the file unless they are compressed."""
        header = read_header(stream, size, name)
        if start is None or (file.remote and header.fortran):  # then its rows cannot be read on their own
            copy = scratch()
            return _array(copy, header._replace(offset=copy.copy(stream, header.end - header.offset)), name)
        return _array(file, header._replace(offset=start + header.offset), name)

    with file.open() as stream, blaming(file.name):
        if stream.read(2) != b"PK":
            stream.seek(0)
            return opened(stream, file.size, file.name, 0)
        members, archive = {}, zipfile.ZipFile(stream)
        for info in archive.filelist:
            stream.seek(info.header_offset + 26)  # the lengths of the name and extra field before a member's bytes
            start = info.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
            with archive.open(info) as member:
                name, stored = f"{file.name} ({info.filename})", info.compress_type == zipfile.ZIP_STORED
                source = opened(member, info.file_size, name, start if stored else None)
            members[info.filename.removesuffix(".npy")] = source
    lengths = {name: len(member) for name, member in members.items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"The arrays of {file.name} need one length, not {lengths}. Choose some with np.load.")
    return Data(members)


def from_npy(path: Any, *, storage_options: dict[str, Any] | None = None) -> Source:
    """Read a `.npy` file, a `.npz` file as a dict, or many of either as consecutive parts.

    Examples:
        >>> np.save("squares.npy", np.arange(5) ** 2)
        >>> jaxload.from_npy("squares.npy")[[4, 2]]
        array([16,  4])
    """
    storage = Storage(storage_options)
    files = storage.files(path, (".npy", ".npz"))
    scratch = functools.cache(Scratch)  # one for all, and only if needed
    return joined(storage.each(lambda file: _open(file, scratch), files), [file.name for file in files])


def from_tokens(path: Any, dtype: Any, *, storage_options: dict[str, Any] | None = None) -> Source:
    """Read files of raw integers of `dtype` as one row of int32 for each token. `windows` cuts them into sequences.

    Examples:
        >>> np.arange(6, dtype=np.uint16).tofile("tokens.bin")
        >>> jaxload.windows(jaxload.from_tokens("tokens.bin", np.uint16), 3)[1]
        array([3, 4, 5], dtype=int32)
    """
    if dtype is None or np.dtype(dtype).kind not in "iu":
        raise TypeError(f"dtype must be the integer type that the tokens were written in, such as uint16; not {dtype}.")
    storage = Storage(storage_options)
    files = storage.files(path)
    return joined(storage.each(functools.partial(_tokens, dtype=np.dtype(dtype)), files), [file.name for file in files])


def _tokens(file: File, dtype: np.dtype) -> Source:
    name, header = file.name, Header((file.size // dtype.itemsize,), False, dtype, 0)
    if file.compressed or name.endswith((".npz", ".zip")):
        raise ValueError(f"{name} is compressed or an archive, not raw tokens. Unpack it first.")
    if file.read(0, len(MAGIC)) == MAGIC:
        with file.open() as stream:
            header = read_header(stream, file.size, name)
        if header.dtype != dtype or len(header.shape) != 1:
            raise ValueError(f"{name} is a .npy of {header.dtype}{list(header.shape)}, not flat {dtype}. Use from_npy.")
    elif file.size % dtype.itemsize:
        raise ValueError(f"{name} has {file.size} bytes, no whole number of {dtype}. Check dtype, or copy it again.")

    def as_int32(tokens: np.ndarray) -> np.ndarray:
        if tokens.size and not np.can_cast(tokens.dtype, np.int32):
            for value in int(tokens.max()), int(tokens.min()):
                if not -(2**31) <= value < 2**31:
                    raise ValueError(f"{name} holds {value} as {dtype}, too large for a token. Check dtype.")
        return cast(tokens, np.dtype(np.int32))

    return Mapped(_array(file, header, name), as_int32)
