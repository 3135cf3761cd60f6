"""One row for each file."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxload._arrays import Tree, objects
from jaxload._checks import checked_function
from jaxload._hints import Hints
from jaxload._source.computed import MapRows
from jaxload._source.ragged import Ragged
from jaxload._source.reader import Reader
from jaxload._source.source import Source
from jaxload._source.spec import OBJECTS
from jaxload._storage.listing import Listing, Storage
from jaxload._storage.paths import Paths, is_url, shown


class FilePaths(Reader):
    """Each file's path. A subclass reads the file, as it then is."""

    spec, opens_files = OBJECTS, True  # type: ignore[assignment]

    def __init__(self, storage: Storage, listing: Listing) -> None:
        self.storage, self._root, self.text_order = storage, listing.root, listing.text_order()
        self.remote = any(map(is_url, listing.paths))
        # In arrays, which worker processes can share, and not in a list of strings, which they cannot.
        names = [path[len(listing.root) :].encode(errors="surrogateescape") for path in listing.paths]
        self._names = Ragged.of_bytes("bytes", names)

    def __len__(self) -> int:
        return len(self._names)

    def paths_of(self, rows: np.ndarray) -> list[str]:
        root = self._root
        return [root + name.decode(errors="surrogateescape") for name in self._names.read(rows).tolist()]

    @property
    def paths(self) -> list[str]:
        return self.paths_of(np.arange(len(self)))

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        return objects(self.paths_of(rows))

    def origin(self, row: int) -> str:
        return shown(self.paths_of(np.array([range(len(self))[row]]))[0])

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        paths = self.paths_of(np.arange(start, stop))
        return self.spec, [shown(path)[len(shown(self._root)) :] for path in paths], self.storage.files(paths)


class FileBytes(FilePaths):
    """Each file's bytes."""

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        return objects(self.storage.read_all(self.paths_of(rows)))

    def examples(self, rows: np.ndarray, hints: Hints) -> Callable[[int], Tree]:
        if self.remote:  # all at once, since it is the waiting that takes the time
            return super().examples(rows, hints)
        paths = self.paths_of(rows)
        return lambda index: self.storage.read_all(paths[index : index + 1])[0]


def from_files(
    files: Paths,
    read: Callable[[str], Any] | None = None,
    *,
    ragged: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> Source:
    """Make each file a row: its bytes, or what `read(path)` returns for its path or URL.

    `ragged=True` lets the sizes of the arrays that `read` returns differ.

    Examples:
        >>> _ = pathlib.Path("a.txt").write_text("hello")
        >>> jaxload.from_files(["a.txt"])[0]
        b'hello'
    """
    storage = Storage(storage_options)
    if checked_function("read", read) is None:
        return FileBytes(storage, storage.list(files))
    return MapRows(FilePaths(storage, storage.list(files)), read, ragged, "read")  # type: ignore[arg-type]
