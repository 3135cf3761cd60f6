"""The local file system."""

import contextlib
import glob
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxload._storage.files import File, LocalFile
from jaxload._storage.paths import is_litter


class Disk:
    """Listing, reading and writing by path. `Remote` has the same methods for URLs."""

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def names(self, folder: str) -> list[str]:
        """What lies directly in `folder`, litter included. Nothing, if there is no such folder."""
        return os.listdir(folder) if os.path.isdir(folder) else []

    def walk(self, folder: str) -> list[str]:
        """The files below `folder`, relative to it."""
        start, found, links = len(os.path.join(folder, "")), [], set[str]()
        for _, entries in _folders(folder):
            found += [entry.path for entry in entries]
            links.update(entry.path for entry in entries if entry.is_symlink())
        return [path[start:] for path in _without_aliases(found, links)]

    def glob(self, pattern: str) -> dict[str, bool]:
        """What matches, and whether each is a folder."""
        root = os.path.dirname(pattern)
        while not os.path.isdir(root):  # a folder that exists is no pattern, whatever its name holds
            root = os.path.dirname(root)
        places: dict[str, str] = {}
        matches = [(path, os.path.dirname(path)) for path in _matches(glob.escape(root) + pattern[len(root) :])]
        real = {folder: os.path.realpath(folder) for folder in {folder for _, folder in matches}}
        for path, folder in sorted(matches, key=lambda match: (real[match[1]] != match[1], match)):
            places.setdefault(real[folder] + path[len(folder) :], path)
        found = list(places.values())
        return {path: os.path.isdir(path) for path in _without_aliases(found, set(filter(os.path.islink, found)))}

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each file directly in `folder`."""
        sizes = {}
        for name in self.names(folder):
            with contextlib.suppress(FileNotFoundError):  # another process has just removed it
                sizes[name] = os.path.getsize(f"{folder}/{name}")
        return sizes

    def files(self, paths: Sequence[str]) -> list[File]:
        return list(map(LocalFile, paths))

    def fixed(self, path: str, size: int) -> File:
        """A file whose name fixes its contents, so that only its size need be watched."""
        if (file := LocalFile(path, immutable=True)).size != size:
            raise file.changed()
        return file

    def read_all(self, paths: Sequence[str]) -> list[bytes]:
        return list(map(_read, paths))

    def write(self, path: str, pieces: Iterable[Any]) -> None:
        """Write a file whole or not at all."""
        folder, name = os.path.split(path)
        os.makedirs(folder, exist_ok=True)
        partial = f"{folder}/{partial_name(name)}"
        try:
            with open(partial, "wb") as stream:
                stream.writelines(pieces)
                stream.flush()
                os.fsync(stream.fileno())
            os.replace(partial, path)
        finally:
            self.remove([partial])

    def remove(self, paths: Sequence[str]) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)


def partial_name(name: str) -> str:
    return f"{name}.{uuid.uuid4().hex}.partial"


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as stream:
        return stream.readall()


def _folders(root: str) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    """Each folder from `root` down, with its files. One that links also lead to comes once, by its own name."""
    if not os.path.isdir(root):
        return
    seen, above = set[str](), os.path.join(os.path.realpath(root), "")
    folders, links = [root], list[str]()
    while folders or links:
        folder = folders.pop() if folders else links.pop(0)
        real = os.path.join(os.path.realpath(folder), "")
        if real in seen or (seen and above.startswith(real)):
            continue
        seen.add(real)
        files = []
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if not is_litter(entry.name):
                if entry.is_dir():
                    (links if entry.is_symlink() else folders).append(entry.path)
                else:
                    files.append(entry)
        yield folder, files


def _matches(pattern: str) -> list[str]:
    """`glob.glob`, whose own `**` would follow a link in a circle."""
    before, stars, after = f"{pattern}/".partition("/**/")
    if not stars:
        return glob.glob(pattern)
    below = (folder for top in glob.glob(before or "/") for folder, _ in _folders(top))
    return [path for folder in below for path in _matches(f"{glob.escape(folder)}/{after[:-1] or '*'}")]


def _without_aliases(paths: list[str], links: set[str]) -> list[str]:
    """Leave out each link whose target is listed too."""
    if not links:
        return paths
    targets = {os.path.realpath(path) for path in paths if path not in links}
    return [path for path in paths if path not in links or os.path.realpath(path) not in targets]
