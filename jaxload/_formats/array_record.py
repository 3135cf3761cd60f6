"""Google's ArrayRecord files, through their own reader."""

import collections
import contextlib
import functools
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxload._arrays import Tree, groups, locate, objects
from jaxload._checks import on_first_use
from jaxload._faults import DamagedFile, StorageError
from jaxload._formats.choices import Columns
from jaxload._formats.examples import FeatureSurvey, parsed
from jaxload._hints import Hints
from jaxload._process import per_process, process_wide
from jaxload._source.source import Source
from jaxload._source.spec import OBJECTS
from jaxload._source.stored import InFiles
from jaxload._storage.budget import Scratch, disk_budget
from jaxload._storage.files import File
from jaxload._storage.indexes import Index, Scanning, indexed
from jaxload._storage.listing import Storage
from jaxload._storage.paths import PathLike, Paths

_MODULE = "array_record.python.array_record_module"
library = on_first_use(_MODULE, "array_record")

# The library loads an index with threads of its own, and crashes where a fork has lost those. So a child leaves the
# index in the file, which is far slower.
_options = ["readahead_buffer_size:0", "max_parallelism:0"]
os.register_at_fork(
    after_in_child=lambda: _options.extend(["index_storage_option:offloaded"] * (_MODULE in sys.modules))
)

_idle = process_wide(lambda: collections.OrderedDict[Any, Any]())  # open readers, by file and thread


class _Local:
    """A file where the library's reader, which takes only a path, can reach it. A remote one is copied."""

    def __init__(self, file: File) -> None:
        self.file = file

    @per_process
    def _copy(self) -> "_Copy":
        return _Copy(self.file)

    @contextlib.contextmanager
    def reader(self) -> Iterator[Any]:
        """A reader for this thread alone. Only so many stay open, since each holds a descriptor."""
        key = weakref.ref(self), threading.get_ident()
        if not self.file.remote:
            self.file.check()
        if (reader := _idle().pop(key, None)) is None:
            path = self._copy.path() if self.file.remote else self.file.path
            reader = library.ArrayRecordReader(path, ",".join(_options[:3]), file_reader_buffer_size=2**12)
        if not reader.ok():
            raise DamagedFile(f"{self.file.name} is no whole ArrayRecord file. Check its format, or copy it again.")
        yield reader
        _idle()[key] = reader
        if len(_idle()) > os.sysconf("SC_OPEN_MAX") // 8:
            _idle().popitem(last=False)


class _Copy:
    """A remote file on temporary disk, until this object goes."""

    def __init__(self, file: File) -> None:
        self._file, self._lock, self._path = file, threading.Lock(), ""

    def path(self) -> str:
        with self._lock:
            if not self._path:
                self._room = Scratch()
                if not self._room.afford(self._file.size):
                    raise StorageError(
                        f"ArrayRecord's reader needs a local copy of {self._file.name}, and the {disk_budget()} bytes "
                        "of temporary disk are used up. Point TMPDIR at a larger disk, or use jaxload.cache_files."
                    )
                descriptor, path = tempfile.mkstemp(".array_record")
                weakref.finalize(self, lambda owner: os.remove(path) if owner == os.getpid() else None, os.getpid())
                with open(descriptor, "wb") as copy, self._file.contents() as stream:
                    shutil.copyfileobj(stream, copy, 2**22)
                self._path = path
        return self._path


class ArrayRecord(InFiles):
    """Each record's bytes."""

    spec, unit = OBJECTS, ("record", 0)  # type: ignore[assignment]

    def __init__(self, listing: Any, files: list[_Local], counts: list[int]) -> None:
        super().__init__([local.file for local in files], counts, listing)
        self._local, self.stays_home = files, self.remote

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        (which, within), records = locate(self.starts, rows), np.empty(len(rows), object)
        for file, places in groups(which):
            found, order = [], np.arange(len(rows))[places][within[places].argsort()]  # so a group is unpacked once
            try:
                with self._local[file].reader() as reader:
                    for record in within[order].tolist():  # asking for a list of them takes twice as long
                        reader.seek(record)
                        found.append(reader.read())
            except (RuntimeError, IndexError) as error:
                where = self.origin(rows[order[len(found)]])
                raise DamagedFile(f"{where}, cannot be read: {error}. Copy the file again.") from None
            records[order] = objects(found)
        return records


def _scan(parse: bool, local: Mapping[File, _Local], file: File, scanning: Scanning) -> Index:
    survey = FeatureSurvey(file.name) if parse else None
    with local[file].reader() as reader:
        count = reader.num_records()
    for start in range(0, count, 2**8) if survey else ():
        for record in _readable(local[file], start, min(start + 2**8, count)):
            survey.skip() if record is None else survey.add(record)  # type: ignore[union-attr]
        scanning.advance(file.size * 2**8 / count)
    return Index(np.array([count]), survey and survey.found)


def _readable(local: _Local, start: int, stop: int) -> list[bytes | None]:
    """None for a damaged record, which is left to raise when it is read."""
    try:
        with local.reader() as reader:
            return reader.read(start, stop)
    except RuntimeError:
        return [None] if stop - start == 1 else [_readable(local, at, at + 1)[0] for at in range(start, stop)]


def from_array_record(
    files: Paths,
    columns: Columns = None,
    *,
    parse: bool = False,
    fill: Mapping[str, Any] | None = None,
    index: PathLike | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Source:
    """Read ArrayRecord files. A row is a record's bytes, or with `parse=True` a `tf.train.Example` as a dict.

    The other arguments are `from_tfrecord`'s.

    Examples:
        >>> from array_record.python.array_record_module import ArrayRecordWriter
        >>> writer = ArrayRecordWriter("words.array_record", "group_size:1")
        >>> writer.write(b"hello"), writer.close()
        (None, None)
        >>> jaxload.from_array_record("words.array_record")[0]
        b'hello'
    """
    if not parse and (columns is not None or fill):
        raise ValueError("columns and fill are for parsed records. Leave them out, or pass parse=True.")
    storage = Storage(storage_options)
    listing = storage.list(files, (".array_record", ".arrayrecord", ".riegeli"), bare=True)
    local = {file: _Local(file) for file in storage.data_files(listing)}
    indexes = indexed(list(local), ("array_record", parse), functools.partial(_scan, parse, local), index, storage)
    records = ArrayRecord(listing, list(local.values()), [each.table.item() for each in indexes])
    return parsed(records, [each.facts for each in indexes], columns, fill) if parse else records
