"""Megatron's indexed datasets: tokens in a `.bin` file, and where each document lies in an `.idx` file."""

import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxload._arrays import offsets
from jaxload._faults import DamagedFile
from jaxload._formats.records import Records
from jaxload._source.end_to_end import EndToEnd, Firsts
from jaxload._source.ragged import cut_rows
from jaxload._source.reader import Reader
from jaxload._source.source import Source
from jaxload._source.spec import exactly, ragged_spec
from jaxload._source.stored import Part, StoredArray
from jaxload._storage.files import File, for_each_file
from jaxload._storage.listing import Listing, Storage
from jaxload._storage.paths import Paths, normal

MAGIC = b"MMIDIDX\0\0"
_HEAD = struct.Struct("<9sQBQQ")  # the magic, a version, a code for the dtype, and counts of sequences and of bounds
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_INT32 = np.dtype(np.int32)


class Head(NamedTuple):
    """What an `.idx` file begins with."""

    dtype: np.dtype
    sequences: int
    bounds: int


def read_head(index: File) -> Head | None:
    """None if the file is not Megatron's."""
    if len(head := index.read(0, _HEAD.size)) < _HEAD.size or not head.startswith(MAGIC):
        return None
    _, version, code, sequences, bounds = _HEAD.unpack(head)
    if version != 1 or code not in _DTYPES:
        raise ValueError(
            f"{index.name} has version {version} and dtype code {code}. Only version 1 with integers is read."
        )
    if _HEAD.size + 12 * sequences + 8 * bounds > index.size:
        raise DamagedFile(f"{index.name} claims {sequences} sequences, more than it holds. Copy it again.")
    return Head(np.dtype(_DTYPES[code]), sequences, bounds)


class Megatron(Records):
    """An int32 array for each document."""

    unit, spec = ("document", 0), ragged_spec(_INT32)  # type: ignore[assignment]

    def __init__(self, listing: Listing, files: list[File], spans: list[np.ndarray], dtype: np.dtype) -> None:
        super().__init__(listing, files, spans)
        self._dtype = dtype

    def cut(self, memory: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        stored = np.frombuffer(b"".join(super().cut(memory, starts, sizes)), self._dtype)
        if (tokens := exactly(stored, _INT32)) is None:
            raise ValueError(f"{self.files[0].name} or a file beside it holds {stored.max()}, too large for a token.")
        lengths = sizes // self._dtype.itemsize
        return cut_rows(
            "array", tokens if tokens.flags.writeable else tokens.copy(), offsets(lengths)[:-1], lengths[:, None]
        )

    def lengths(self) -> np.ndarray:
        return self.spans[:, 0, 1] // self._dtype.itemsize

    def end_to_end(self) -> Reader:
        parts = [Part(file, 0, file.size // self._dtype.itemsize, self._dtype) for file in self.files]
        return EndToEnd(StoredArray(parts, (), _INT32), Firsts(self, self.lengths()))

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return *super().facts(start, stop), self._dtype.str, self.spans[start:stop]


def _spans(index: File, tokens: File, head: Head) -> np.ndarray:
    data = index.read(0, index.size)
    lengths = np.frombuffer(data, "<i4", head.sequences, _HEAD.size)
    starts = np.frombuffer(data, "<i8", head.sequences, _HEAD.size + 4 * head.sequences)
    bounds = np.frombuffer(data, "<i8", head.bounds, _HEAD.size + 12 * head.sequences)
    ends = offsets(lengths) * head.dtype.itemsize
    if (
        (lengths < 0).any()
        or (ends[:-1] != starts).any()
        or (np.diff(bounds) < 0).any()
        or bounds[:1].tolist() != [0]
        or bounds[-1] != head.sequences
    ):
        raise DamagedFile(
            f"{index.name} is damaged: its sequences or documents do not follow each other. Copy it again."
        )
    if ends[-1] != tokens.size:
        cut = int(np.searchsorted(ends[bounds], tokens.size, "right")) - 1
        raise DamagedFile(
            f"{tokens.name} has {tokens.size} bytes, which end in document {cut}, and its index needs {ends[-1]}. "
            "Copy both again."
        )
    return np.column_stack([ends[bounds[:-1]], np.diff(ends[bounds])])[:, None]


def from_megatron(prefix: Paths, *, storage_options: dict[str, Any] | None = None) -> Source:
    """Read `PREFIX.bin` and `PREFIX.idx` with an int32 array for each document. A folder, glob or list gives several.

    Examples:
        >>> import struct
        >>> np.uint16([5, 6, 7]).tofile("corpus.bin")
        >>> _ = pathlib.Path("corpus.idx").write_bytes(
        ...     struct.pack("<9sQBQQ2i2q3q", b"MMIDIDX", 1, 8, 2, 3, 2, 1, 0, 4, 0, 1, 2))
        >>> jaxload.from_megatron("corpus")[0]
        array([5, 6], dtype=int32)
    """
    storage = Storage(storage_options)
    names = [normal(each) for each in (prefix if isinstance(prefix, list | tuple) else [prefix])]  # type: ignore

    def indexes_of(name: str) -> Listing:
        try:
            return storage.list(name.removesuffix(".bin").removesuffix(".idx") + ".idx")
        except FileNotFoundError:
            return storage.list(name, (".idx",))

    listings = storage.for_each(indexes_of, names)
    listing = listings[0] if len(listings) == 1 else Listing([path for each in listings for path in each.paths], "")
    indexes = storage.data_files(listing)
    files = storage.data_files(listing._replace(paths=[path.removesuffix(".idx") + ".bin" for path in listing.paths]))
    heads = []
    for index, head in zip(indexes, for_each_file(read_head, indexes)):
        if head is None:
            raise ValueError(f"{index.name} is no Megatron index, which begins with {MAGIC!r}. Check the prefix.")
        heads.append(head)
        if head.dtype != heads[0].dtype:
            raise ValueError(
                f"{indexes[0].name} has {heads[0].dtype} and {index.name} {head.dtype}. Open each, and use concat."
            )
    beside = dict(zip(indexes, zip(files, heads)))
    spans = for_each_file(lambda index: _spans(index, *beside[index]), indexes)
    return Megatron(listing, files, spans, heads[0].dtype)
