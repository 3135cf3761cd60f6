"""Tar archives of samples, as WebDataset writes them."""

import array
import copy
import io
import tarfile
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np

from jaxload._arrays import Tree
from jaxload._faults import DamagedFile
from jaxload._formats.indexing import in_workers
from jaxload._formats.records import Records
from jaxload._hints import Hints
from jaxload._source.ragged import Ragged
from jaxload._source.reader import Reader
from jaxload._source.source import Source
from jaxload._source.spec import OBJECTS
from jaxload._storage.files import File, codec_of
from jaxload._storage.indexes import Index, Scanning, indexed
from jaxload._storage.listing import Listing, Storage
from jaxload._storage.paths import PathLike, Paths, describes_data, is_litter

KEY = "__key__"
_LONGEST_HEADER = 2**24
_MOST_EXTENSIONS = 1000


class Tar(Records):
    """A dict for each sample: its members' bytes by extension, and its key."""

    unit, gap = ("sample", 0), 4 * tarfile.BLOCKSIZE  # members lie a few headers apart

    def __init__(self, listing: Listing, files: Sequence[File], indexes: Sequence[Index]) -> None:
        names = sorted({name for index in indexes for name in index.facts["extensions"]})
        tables = [np.full((len(index.table), len(names), 2), -1) for index in indexes]
        for table, index in zip(tables, indexes):
            table[:, [names.index(name) for name in index.facts["extensions"]]] = index.table
        super().__init__(listing, files, tables, names)
        keys = np.frombuffer(b"".join(index.facts["keys"].encode(errors="replace") for index in indexes), np.uint8)
        starts = np.append(0, np.flatnonzero(keys == 0) + 1)
        self._keys = Ragged("text", keys, starts[:-1], np.diff(starts)[:, None] - 1)
        self._with_keys = True

    @property
    def spec(self) -> Tree:  # type: ignore[override]
        return {KEY: OBJECTS, **super().spec} if self._with_keys else super().spec

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        members = super().read(rows, hints)
        return {KEY: self._keys.read(rows), **members} if self._with_keys else members

    def column(self, name: str) -> Reader:
        return self._keys if name == KEY else super().column(name)

    def select(self, names: Sequence[str]) -> Reader:
        view = copy.copy(self)
        view.names, view.fields, view._with_keys = names, list(map(list(self.names or ()).index, names)), False
        return view

    def origin(self, row: int) -> str:
        return f"{super().origin(row)} ({self._keys[row]})"

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return *super().facts(start, stop), self.spans[start:stop, self.fields]


class _Headers(io.RawIOBase):
    """A stream that refuses the long reads which a damaged header would ask for.

    It also counts its own position. Asking the system lets go of the GIL, and threads would then fight over it.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._position, self.last = stream, 0, b""

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = self._stream.seek(offset, whence)
        return self._position

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= _LONGEST_HEADER:
            raise ValueError(f"a header claims {size} bytes")
        self.last = self._stream.read(size)
        self._position += len(self.last)
        return self.last


class _Samples:
    """Groups an archive's members by key. It keeps little for each, since an archive may have millions."""

    def __init__(self) -> None:
        self.keys: list[str] = []
        self.spans: dict[str, Any] = {}  # by extension: each row's start and size, or -1
        self._row_of: dict[str, int] = {}

    def find(self, key: str, extension: str) -> Sequence[int]:
        row = self._row_of.get(key, len(self.keys))
        span = self.spans.get(extension, ())[2 * row : 2 * row + 2]
        return span if span and span[1] >= 0 else ()

    def add(self, member: tarfile.TarInfo) -> None:
        span = self.find(*_split(member.linkname)) if member.islnk() else (member.offset_data, member.size)
        if not span or not (member.islnk() or member.isreg()) or member.issparse():
            raise ValueError(f"{member.name} is a link or a sparse file. Write the archive with `tar -h`")
        key, extension = _split(member.name)
        if (
            not extension
            or describes_data(member.name)
            or any(is_litter(x) for x in member.name.split("/") if x != ".")
        ):
            return
        if key not in self._row_of or self.find(key, extension):  # a key that comes again begins another sample
            self._row_of[key] = len(self.keys)
            self.keys.append(key)
        if extension not in self.spans and len(self.spans) == _MOST_EXTENSIONS:
            raise ValueError(f"all after a name's first dot is its extension, and it has over {len(self.spans)} kinds")
        spans, at = self.spans.setdefault(extension, array.array("q")), 2 * self._row_of[key]
        spans.extend([-1] * (at + 2 - len(spans)))
        spans[at], spans[at + 1] = span

    def table(self) -> np.ndarray:
        table = np.full((len(self.keys), len(self.spans), 2), -1)
        for field, spans in enumerate(self.spans.values()):
            table[: len(spans) // 2, field] = np.frombuffer(spans, np.int64).reshape(-1, 2)
        return table


def _split(path: str) -> tuple[str, str]:
    """A member's key and extension."""
    folder, slash, name = path.rpartition("/")
    stem, _, extension = name.partition(".")
    return folder + slash + stem, extension.lower()


def _scan(file: File, scanning: Scanning) -> Index:
    samples, done, codec = _Samples(), 0, codec_of(file.read(0, 10))
    with file.as_coded(codec).contents() as stream:
        try:
            archive = tarfile.TarFile(fileobj=(headers := _Headers(stream)))  # type: ignore[arg-type]
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                if archive.offset > done + 2**20:
                    scanning.advance(archive.offset - done)
                    done = archive.offset
                if not member.isdir():
                    samples.add(member)
            # `tarfile` takes a damaged header for the end. The true end is zeros, and nothing else.
            if len(rest := headers.last) < tarfile.BLOCKSIZE:
                raise ValueError("it ends early")
            while rest and not rest.strip(b"\0"):
                rest = stream.read(2**16)
            if rest:
                raise ValueError("a header is damaged, or another archive follows")
        except (tarfile.TarError, ValueError, EOFError, OverflowError) as error:
            raise DamagedFile(
                f"{file.name} cannot be read after {len(samples.keys)} samples: {error}. "
                "Check its format, or copy it again."
            ) from None
    keys = "".join(f"{key}\0" for key in samples.keys)
    return Index(samples.table(), {"extensions": list(samples.spans), "keys": keys, "codec": codec})


def from_tar(
    files: Paths, *, index: PathLike | None = None, workers: int = 0, storage_options: dict[str, Any] | None = None
) -> Source:
    """Read WebDataset's tar files. A row is a dict of a sample's members, as bytes by extension, and its `"__key__"`.

    A member that a sample lacks is None. The index is kept in the folder `index`, or in the user's cache.
    `workers` processes make it, a file at a time.

    Examples:
        >>> import tarfile
        >>> _ = pathlib.Path("cat.txt").write_text("meow")
        >>> with tarfile.open("pets.tar", "w") as archive:
        ...     archive.add("cat.txt")
        >>> jaxload.from_tar("pets.tar")[0]
        {'__key__': 'cat', 'txt': b'meow'}
    """
    storage = Storage(storage_options)
    found = storage.data_files(listing := storage.list(files, (".tar", ".tgz")))
    with in_workers(_scan, workers, len(found)) as scan:
        indexes = indexed(found, "tar", scan, index, storage)
    return Tar(listing, [file.as_coded(each.facts["codec"]) for file, each in zip(found, indexes)], indexes)
