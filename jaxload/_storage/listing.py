"""From what a user names to the files that hold the data."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxload._arrays import Tree
from jaxload._storage.disk import Disk
from jaxload._storage.files import CODECS, File, for_each_file
from jaxload._storage.paths import (
    Paths,
    common_folder,
    describes_data,
    expand_ranges,
    is_litter,
    is_url,
    normal,
    numeric_order,
    shown,
)
from jaxload._storage.remote import Remote
from jaxload._threads import WAITING_THREADS, parallel

# What may follow a format's own suffix. A file that jaxload cannot unpack is listed too, and gives an error.
_AFTER_SUFFIX = r"([-_]\d+(-of-\d+)?)?(\.(gz|gzip|bz2|xz|zst|zstd|snappy|lz4|lzo|br|brotli|zip|7z))?"
_SHARD = r"-\d+-of-\d+"
_LFS_POINTER = b"version https://git-lfs"


class TextOrder(NamedTuple):
    """Files that were sorted as text, though their numbers say otherwise, as with `10.npy` before `2.npy`."""

    example: str
    numeric: list[int]


class Listing(NamedTuple):
    """Paths in order. `root` is the folder that was searched, or else the one that they share, with a closing slash."""

    paths: list[str]
    root: str
    searched: bool = False

    def text_order(self) -> TextOrder | None:
        if not self.searched or (order := numeric_order(self.paths)) is None:
            return None
        at = next(place for place, index in enumerate(order) if place != index)
        return TextOrder(f"{shown(self.paths[at])} before {os.path.basename(shown(self.paths[order[at]]))}", order)


class Storage:
    """Paths and URLs alike. `options` are for the URLs' file systems."""

    def __init__(self, options: dict[str, Any] | None = None) -> None:
        self._disk, self._remote = Disk(), Remote(options or {})

    def at(self, path: str) -> Disk | Remote:
        return self._remote if is_url(path) else self._disk

    def read_all(self, paths: Sequence[str]) -> list[bytes]:
        return self._each("read_all", paths)

    def files(self, paths: Sequence[str]) -> list[File]:
        return self._each("files", paths)

    def _each(self, method: str, paths: Sequence[str]) -> list[Tree]:
        """Call a method on all the URLs at once, and on all the local paths."""
        urls = [path for path in paths if "://" in path]
        if len(urls) in (0, len(paths)):
            return getattr(self._remote if urls else self._disk, method)(paths)
        found = dict(zip(urls, getattr(self._remote, method)(urls)))
        return [found[path] if path in found else getattr(self._disk, method)([path])[0] for path in paths]

    def for_each[T](self, fn: Callable[[str], T], paths: Sequence[str]) -> list[T]:
        """`fn(path)` for each. Those for URLs wait at the same time."""
        urls = list(filter(is_url, paths))
        for url in urls:  # so that the threads share one client, and one commit of the Hub
            self._remote.locate(url)
        return parallel(fn, paths, WAITING_THREADS * bool(urls))

    def data_files(self, listing: Listing) -> list[File]:
        files = self.files(listing.paths)
        suspects = [file for file in files if 120 <= file.size <= 200]
        for file, head in zip(suspects, for_each_file(lambda file: file.read(0, len(_LFS_POINTER)), suspects)):
            if head == _LFS_POINTER:
                raise ValueError(f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull` to fetch it.")
        return files

    def below(self, folder: str, suffixes: Sequence[str] = ()) -> list[str]:
        """The sorted data files in a folder and its subfolders, relative to it."""
        wanted = re.compile(
            rf"({'|'.join(each if each == _SHARD else re.escape(each) for each in suffixes)}){_AFTER_SUFFIX}$",
            re.IGNORECASE,
        )
        names = (name for name in self.at(folder).walk(folder) if not any(map(is_litter, name.split("/"))))
        return sorted(name for name in names if not describes_data(name) and (not suffixes or wanted.search(name)))

    def list(self, files: Paths, suffixes: Sequence[str] = (), one_kind: bool = False, bare: bool = False) -> Listing:
        """What a path, folder, glob, range or list stands for. `suffixes` chooses among a folder's files.

        With `one_kind`, files of several suffixes are refused, since some may not be data. With `bare`, a folder's
        files that are named like `train-00000-of-00008` count too.
        """
        suffixes = [*suffixes, _SHARD] if bare else suffixes
        if isinstance(files, str | os.PathLike):
            path = normal(files)
            if len(files := expand_ranges(path)) == 1 or os.path.exists(path):
                return self._search(path if os.path.exists(path) else files[0], suffixes, one_kind)
        elif isinstance(files, set | frozenset | bytes) or not hasattr(files, "__iter__"):
            raise TypeError(f"files must be a path, a folder, a glob or a list of paths, not {files!r:.80}.")
        paths = list(map(normal, files))
        others = [path for path in paths if not _is_one_file(path)]
        inside = dict(zip(others, self.for_each(lambda path: self.list(path, suffixes, one_kind).paths, others)))
        found = [each for path in paths for each in inside.get(path, (path,))]
        if not found:
            raise ValueError("files is an empty list. Pass at least one file.")
        return Listing(found, common_folder(found))

    def _search(self, path: str, suffixes: Sequence[str], one_kind: bool) -> Listing:
        if self.at(path).is_file(path):
            return Listing([path], common_folder([path]))
        root = path.rstrip("/") + "/"
        found = [root + name for name in self.below(path, suffixes)]
        if not found and (magic := re.search(r"[*?[]", path)):
            found = self._matching(path, suffixes)
            root = common_folder([path[: magic.start()], *found])
        if not found:
            kinds = (
                f" A folder's files must end in one of {[each for each in suffixes if each != _SHARD]}."
                if suffixes
                else ""
            )
            raise FileNotFoundError(f"No file is at, in or matched by {shown(path)}. Check the path.{kinds}")
        if one_kind and len(examples := {_kind(shown(each)): os.path.basename(shown(each)) for each in found}) > 1:
            raise ValueError(
                f"{shown(path)} has files of several kinds, such as {' and '.join([*examples.values()][:2])}. "
                "Choose the data with a glob that ends in its suffix, or list the files."
            )
        return Listing(found, root, searched=True)

    def _matching(self, pattern: str, suffixes: Sequence[str]) -> Any:
        named, found, ending = set(pattern.split("/")), set(), os.path.splitext(pattern)[1]
        for path, is_folder in self.at(pattern).glob(pattern).items():
            if any(map(is_litter, set(path.split("/")) - named)):
                continue
            if not is_folder:
                found.add(path)
            elif suffixes or (ending and not glob.has_magic(ending)):  # as Spark writes `table.parquet/part-0.parquet`
                found.update(f"{path.rstrip('/')}/{name}" for name in self.below(path, suffixes))
        return sorted({path for path in found if not describes_data(path)} or found)


def _is_one_file(path: str) -> bool:
    """A plain URL is taken for one, since a long list of them must not cost a request each."""
    return not re.search(r"\*|\.\.\d+\}|/$", path) if is_url(path) else os.path.isfile(path)


def _kind(path: str) -> str:
    """A file's suffix, apart from compression and numbering."""
    stem, suffix = os.path.splitext(path.lower())
    suffix = os.path.splitext(stem)[1] if suffix in CODECS else suffix
    return suffix if suffix[1:].isalpha() else ""
