"""NumPy's `.npy` and `.npz` files."""

import io
import itertools
import math
import struct
import zipfile
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

import numpy as np

from jaxload._arrays import Tree
from jaxload._buffers import cast
from jaxload._faults import DamagedFile, blaming
from jaxload._formats.choices import Columns, chosen
from jaxload._hints import Hints
from jaxload._process import per_process
from jaxload._source.concat import joined
from jaxload._source.data import Data
from jaxload._source.reader import Reader
from jaxload._source.source import Source
from jaxload._source.spec import LeafSpec, native
from jaxload._source.stored import InFiles, Part, StoredArray
from jaxload._storage.files import File, LocalFile, Packed, for_each_file, local_copy
from jaxload._storage.listing import Listing, Storage
from jaxload._storage.paths import Paths
from jaxload._storage.streams import expect
from jaxload._take import take_rows

MAGIC = np.lib.format.MAGIC_PREFIX
_LONGEST_HEADER = 2**20
_ZIP_READ = 2**12 + 2**10  # bytes: the least that `zipfile` reads of a member, and room for its header


class Header(NamedTuple):
    """What a `.npy` file says of its array, which begins at byte `offset`."""

    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    offset: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    @property
    def native(self) -> np.dtype:
        return native(self.dtype)

    def view(self, memory: Any) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, memory, self.offset, order="F" if self.fortran else "C")


def read_header(stream: IO[bytes], stop: int, name: str, raw_bytes: bool = False) -> Header:
    """The header at the stream's position, checked against `stop`, where the bytes end."""
    with blaming(name):
        version = np.lib.format.read_magic(stream)
        length = int.from_bytes(stream.read(2 if version == (1, 0) else 4), "little")
        if version not in ((1, 0), (2, 0), (3, 0)) or length > _LONGEST_HEADER:
            raise ValueError(f"its header claims version {version} and {length} bytes")
        # NumPy has no public reader for version 3, which is version 2 in UTF-8.
        text = stream.read(length).decode("utf-8" if version == (3, 0) else "latin-1")
        escaped = text.encode("ascii", "backslashreplace")
        fields = np.lib.format.read_array_header_2_0(
            io.BytesIO(struct.pack("<I", len(escaped)) + escaped), len(escaped)
        )
    header = Header(*fields, stream.tell())
    if header.dtype.hasobject:
        raise ValueError(f"{name} holds pickled objects, which jaxload never loads. Save arrays of numbers or strings.")
    if header.dtype.kind == "V" and not header.dtype.names and not raw_bytes:
        raise ValueError(
            f"{name} holds raw {header.dtype}, as np.save writes bfloat16 and its kin without their name. "
            'Pass np.load(path, mmap_mode="r").view(jnp.bfloat16) as the data, with the dtype that you saved.'
        )
    if header.end > stop or min(header.shape, default=0) < 0:
        raise DamagedFile(
            f"{name} is cut short or damaged: {header.dtype}{list(header.shape)} needs {header.end - header.offset} "
            f"bytes, and it has {stop - header.offset}. Write or copy it again."
        )
    if header.end < stop:
        raise DamagedFile(
            f"{name} has {stop - header.end} bytes after its array, as when np.save is called again on an open file. "
            "Save each array to a file of its own."
        )
    return header


class Fortran(InFiles):
    """An array in Fortran order. A row is spread over the whole file, so one that is not local is copied first."""

    def __init__(self, file: File, header: Header, listing: Listing) -> None:
        super().__init__([file], header.shape[:1], listing)
        self._header, self.stays_home = header, not isinstance(file, LocalFile)
        self.spec = LeafSpec(header.shape[1:], header.native)  # type: ignore[assignment]

    @per_process
    def _copy(self) -> np.ndarray:
        return local_copy(self.files[0])

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        if not isinstance(file := self.files[0], LocalFile):
            return cast(take_rows(self._header.view(self._copy), rows), self._header.native)
        file.check()
        result = take_rows(self._header.view(file.map() if (kept := file.kept_map()) is None else kept), rows)
        file.check()
        return cast(result, self._header.native)

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return *super().facts(start, stop), self._header.offset


def _arrays(file: File, columns: Columns) -> dict[str | None, tuple[File, Header]]:
    """Where a file's arrays lie: a `.npz` file's by name, and a `.npy` file's under None."""
    with file.open(2**9) as stream, blaming(file.name):
        if stream.read(2) != b"PK":
            if columns is not None:
                raise ValueError(f"{file.name} is one array, and has no columns to choose. Leave columns out.")
            stream.seek(0)
            return {None: (file, read_header(stream, file.size, file.name))}
        arrays: dict[str | None, tuple[File, Header]] = {}
        expect(stream, [(file.size - _ZIP_READ, file.size)])
        archive = zipfile.ZipFile(stream)
        members = {info.filename.removesuffix(".npy"): info for info in archive.filelist}
        members = {name: members[name] for name in chosen(columns, list(members), file.name)}
        expect(stream, [(info.header_offset, info.header_offset + _ZIP_READ) for info in members.values()])
        for name, info in members.items():
            stream.seek(info.header_offset + 26)  # the lengths of the name and extra field before a member's bytes
            start = info.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
            with archive.open(info) as member:
                header = read_header(member, info.file_size, f"{file.name} ({info.filename})")
            stored = info.compress_type == zipfile.ZIP_STORED
            place = file if stored else Packed(file, member=info.filename)
            arrays[name] = place, header._replace(offset=header.offset + start * stored)
    if len(set((lengths := {name: header.shape[:1] for name, (_, header) in arrays.items()}).values())) != 1:
        found = {name: shape[0] if shape else "none" for name, shape in lengths.items()}
        raise ValueError(f"The arrays of {file.name} need one length, not {found}. Choose some with columns=.")
    return arrays


def _one_array(parts: list[tuple[File, Header]], listing: Listing) -> Reader:
    """Files that are alike make one reader, so that one request can serve them all."""
    for file, header in parts:
        if not header.shape:
            raise ValueError(f"{file.name} holds one value, not rows. Save arrays with at least one axis.")
    parts = [(file, header) for file, header in parts if header.shape[0]] or parts[:1]
    readers: list[Reader] = []
    for (shape, dtype, fortran), run in itertools.groupby(parts, lambda p: (p[1].shape[1:], p[1].native, p[1].fortran)):
        if fortran:
            readers += [Fortran(file, header, listing) for file, header in run]
        else:
            alike = [Part(file, header.offset, header.shape[0], header.dtype) for file, header in run]
            readers.append(StoredArray(alike, shape, dtype, listing))
    return joined(readers, [reader.files[0].name for reader in readers])  # type: ignore[attr-defined]


def from_npy(path: Paths, columns: Columns = None, *, storage_options: dict[str, Any] | None = None) -> Source:
    """Read a `.npy` file, a `.npz` file as a dict, or many of either as consecutive parts.

    `columns` chooses among the members of a `.npz`.

    Examples:
        >>> np.save("squares.npy", np.arange(5) ** 2)
        >>> jaxload.from_npy("squares.npy")[[4, 2]]
        array([16,  4])
    """
    storage = Storage(storage_options)
    files = storage.data_files(listing := storage.list(path, (".npy", ".npz")))
    found = for_each_file(lambda file: _arrays(file, columns), files)
    for file, arrays in zip(files, found):
        if arrays.keys() != found[0].keys():
            kinds = [sorted(each) if None not in each else "one array" for each in (found[0], arrays)]  # type: ignore
            raise ValueError(
                f"{files[0].name} has {kinds[0]}, and {file.name} has {kinds[1]}. Choose files that agree."
            )
    readers = {name: _one_array([arrays[name] for arrays in found], listing) for name in found[0]}
    return Data.of(readers.get(None, readers))
