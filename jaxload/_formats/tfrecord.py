"""TensorFlow's TFRecord files, without TensorFlow."""

import array
import functools
import struct
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from jaxload._arrays import Tree
from jaxload._checks import on_first_use
from jaxload._faults import DamagedFile
from jaxload._formats.choices import Columns
from jaxload._formats.examples import FeatureSurvey, check_parsing, parsed
from jaxload._formats.indexing import in_workers
from jaxload._formats.records import Records
from jaxload._hints import Hints
from jaxload._source.source import Source
from jaxload._storage.files import File, codec_of
from jaxload._storage.indexes import Index, Scanning, indexed
from jaxload._storage.listing import Storage
from jaxload._storage.paths import PathLike, Paths

crc32c = on_first_use("google_crc32c", "tfrecord")

LONGEST_RECORD = 2**31  # protobuf's own limit
_HEAD = struct.Struct("<QI")  # a record's length and its checksum; then come the record and its own checksum


def _masked(crc: Any) -> Any:
    """TFRecord's twist on a checksum, for an int or an int64 array."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class TFRecord(Records):
    """Each record's bytes. A span takes in the checksum after them."""

    unit = ("record", 0)

    def cut(self, memory: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        records = super().cut(memory, starts, sizes - 4)
        stored = memory[(starts + sizes - 4)[:, None] + np.arange(4)].view("<u4")[:, 0]
        records[_masked(np.fromiter(map(crc32c.value, records), np.int64, len(records))) != stored] = None
        return records

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        records = super().read(rows, hints)
        if None in (found := records.tolist()):
            raise DamagedFile(f"{self.origin(rows[found.index(None)])}, fails its checksum. Copy the file again.")
        return records


def _read(stream: IO[bytes], size: int) -> bytes:
    """Up to `size` bytes, taking memory only for those that are there."""
    pieces = []
    while size and (piece := stream.read(min(size, 2**24))):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


def _is_head(head: bytes) -> bool:
    return len(head) == _HEAD.size and _masked(crc32c.value(head[:8])) == _HEAD.unpack(head)[1]


def _scan(parse: bool, file: File, scanning: Scanning) -> Index:
    codec = None if _is_head(head := file.read(0, _HEAD.size)) else codec_of(head)
    spans, survey, start = array.array("q"), FeatureSurvey(file.name) if parse else None, 0

    def damaged(fault: str) -> DamagedFile:
        kinds = " Only plain and gzip TFRecord files are read." * (not start)
        return DamagedFile(f"{file.name}, record {len(spans) // 2}, {fault}. Copy the file again.{kinds}")

    with file.as_coded(codec).contents() as stream:
        try:
            while head := stream.read(_HEAD.size):
                if not _is_head(head):
                    raise damaged("has a damaged or cut header")
                size = _HEAD.unpack(head)[0] + 4
                if size > (LONGEST_RECORD if codec else file.size - start - _HEAD.size):
                    raise damaged(f"claims {size - 4} bytes, more than the file holds")
                if len(record := _read(stream, size)) < size:
                    raise damaged("is cut short")
                # A damaged record is left to raise when it is read, where `max_bad_rows` can take it.
                if survey and _masked(crc32c.value(record[:-4])) == int.from_bytes(record[-4:], "little"):
                    survey.add(record[:-4])
                elif survey:
                    survey.skip()
                spans.extend((start + _HEAD.size, size))
                start += _HEAD.size + size
                if not len(spans) % 2**11:
                    scanning.advance(start - (spans[-(2**11)] - _HEAD.size))
        except EOFError:
            raise damaged("is cut short") from None
    return Index(np.array(spans, np.int64).reshape(-1, 1, 2), {"codec": codec, "features": survey and survey.found})


def from_tfrecord(
    files: Paths,
    columns: Columns = None,
    *,
    parse: bool = True,
    fill: Mapping[str, Any] | None = None,
    index: PathLike | None = None,
    workers: int = 0,
    storage_options: dict[str, Any] | None = None,
) -> Source:
    """Read TFRecord files, plain or gzip. A row is a `tf.train.Example` as a dict, or with `parse=False` its bytes.

    `fill` gives values for features that some records lack. The index is kept in the folder `index`, or in the user's
    cache. `workers` processes make it, a file at a time. Checksums are checked.

    Examples:
        >>> _ = pathlib.Path("one.tfrecord").write_bytes(bytes.fromhex(
        ...     "0e00000000000000c5e5693f0a0c0a0a0a017812051a030a010798993925"))
        >>> jaxload.from_tfrecord("one.tfrecord")[:]
        {'x': array([7])}
    """
    check_parsing(parse, columns, fill)
    storage = Storage(storage_options)
    found = storage.data_files(
        listing := storage.list(files, (".tfrecord", ".tfrecords", ".tfrec", ".record"), bare=True)
    )
    with in_workers(functools.partial(_scan, parse), workers, len(found)) as scan:
        indexes = indexed(found, ("tfrecord", parse), scan, index, storage)
    found = [file.as_coded(each.facts["codec"]) for file, each in zip(found, indexes)]
    records = TFRecord(listing, found, [each.table for each in indexes])
    return parsed(records, [each.facts["features"] for each in indexes], columns, fill) if parse else records
