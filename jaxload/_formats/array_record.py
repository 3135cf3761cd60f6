"""Google's ArrayRecord files, through their own reader."""

import functools
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxload._arrays import Tree, groups, locate, objects
from jaxload._faults import DamagedFile, StorageError
from jaxload._formats.choices import Columns
from jaxload._formats.examples import FeatureSurvey, check_parsing, parsed
from jaxload._formats.riegeli import Found, read_records
from jaxload._hints import Hints
from jaxload._process import per_process
from jaxload._source.source import Source
from jaxload._source.spec import OBJECTS
from jaxload._source.stored import InFiles
from jaxload._storage.budget import Scratch, disk_budget
from jaxload._storage.files import File
from jaxload._storage.indexes import Index, Scanning, indexed
from jaxload._storage.listing import Storage
from jaxload._storage.paths import PathLike, Paths


class _Local:
    """A file where the library's reader, which takes only a path, can reach it. A remote one is copied."""

    def __init__(self, file: File) -> None:
        self.file = file

    @per_process
    def _copy(self) -> "_Copy":
        return _Copy(self.file)

    @property
    def at_hand(self) -> bool:
        return not self.file.remote or bool(self._copy.made)

    def path(self) -> str:
        return self._copy.path() if self.file.remote else self.file.path

    def read(self, numbers: list[int]) -> Found:
        if not (file := self.file).remote:
            file.check()
        found = read_records(self.path(), repr(file.version), numbers)
        if found.total is None:
            raise DamagedFile(f"{file.name} is no whole ArrayRecord file. Check its format, or copy it again.")
        return found


class _Copy:
    """A remote file on temporary disk, until this object goes. `made` is its path, once it is there."""

    def __init__(self, file: File) -> None:
        self._file, self._lock, self.made = file, threading.Lock(), ""

    def path(self) -> str:
        with self._lock:
            if not self.made:
                self._room = Scratch()
                if not self._room.afford(self._file.size):
                    raise StorageError(  # it names no file, since threads race for the room
                        f"ArrayRecord's reader needs a local copy of each remote file, and the {disk_budget()} bytes "
                        "of temporary disk are used up. Point TMPDIR at a larger disk, or use jaxload.cache_files."
                    )
                descriptor, path = tempfile.mkstemp(".array_record")
                weakref.finalize(self, lambda owner: os.remove(path) if owner == os.getpid() else None, os.getpid())
                with open(descriptor, "wb") as copy, self._file.contents() as stream:
                    shutil.copyfileobj(stream, copy, 2**22)
                self.made = path
        return self.made


class ArrayRecord(InFiles):
    """Each record's bytes."""

    spec, unit = OBJECTS, ("record", 0)  # type: ignore[assignment]

    def __init__(self, listing: Any, files: list[_Local], counts: list[int]) -> None:
        super().__init__([local.file for local in files], counts, listing)
        self._local, self.stays_home = files, self.remote

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        (which, within), records = locate(self.starts, rows), np.empty(len(rows), object)
        wanted = list(groups(which))
        if self.remote:
            hints.threads.map(_Local.path, [x for file, _ in wanted if not (x := self._local[file]).at_hand], slow=True)
        for file, places in wanted:
            order = np.arange(len(rows))[places][within[places].argsort()]  # so that a group is unpacked once
            _, found, fault = self._local[file].read(within[order].tolist())
            if len(found) < len(order):
                where = self.origin(rows[order[len(found)]])
                raise DamagedFile(f"{where}, cannot be read: {fault}. Copy the file again.")
            records[order] = objects(found)
        return records


def _scan(parse: bool, local: Mapping[File, _Local], file: File, scanning: Scanning) -> Index:
    survey, count, done = FeatureSurvey(file.name), local[file].read([]).total or 0, 0
    while parse and done < count:
        found = local[file].read(numbers := list(range(done, min(done + 2**8, count)))).records
        for record in found:
            survey.add(record)
        if damaged := len(found) < len(numbers):  # it is left to raise when it is read
            survey.skip()
        scanning.advance(file.size * (len(found) + damaged) / count)
        done += len(found) + damaged
    return Index(np.array([count]), survey.found if parse else None)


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
    check_parsing(parse, columns, fill)
    storage = Storage(storage_options)
    listing = storage.list(files, (".array_record", ".arrayrecord", ".riegeli"), bare=True)
    local = {file: _Local(file) for file in storage.data_files(listing)}
    indexes = indexed(list(local), ("array_record", parse), functools.partial(_scan, parse, local), index, storage)
    records = ArrayRecord(listing, list(local.values()), [each.table.item() for each in indexes])
    return parsed(records, [each.facts for each in indexes], columns, fill) if parse else records
