"""Files at URLs, through fsspec."""

import glob
import io
import time
from collections.abc import Callable
from typing import IO, Any, TypeVar

from jaxload._checks import optional
from jaxload._read.files import Disk, File, shown

T = TypeVar("T")

PAUSES = (0.1, 0.5, 2.0)  # seconds before each new try
STALL_SECONDS = 30
_FINAL = (FileNotFoundError, PermissionError, ImportError, TypeError, MemoryError)


def _retrying(url: str, attempt: Callable[[], T]) -> T:
    for pause in (*PAUSES, None):
        try:
            return attempt()
        except Exception as error:
            # fsspec's HTTP client reports any failure to reach a file as its absence.
            cause = (error.__cause__ or error) if url.startswith("http") else error
            status = getattr(cause, "status", None)
            final = isinstance(cause, _FINAL) or (isinstance(status, int) and status < 500 and status not in (408, 429))
            if final or pause is None:
                absent = isinstance(cause, FileNotFoundError) or status == 404
                reason = type(cause).__name__ + (f" {status}" if status else "")
                if url == shown(url):  # else the client's words may hold the URL's secrets
                    reason += f": {cause}"
                raise (FileNotFoundError if absent else OSError)(
                    f"{shown(url)} cannot be read ({reason}). Check the URL, the server and storage_options."
                ) from (error if url == shown(url) else None)
        time.sleep(pause)
    raise AssertionError


class Remote(Disk):
    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options

    def locate(self, url: str) -> tuple[Any, str]:
        """A file system, which fsspec caches, and the URL's path in it."""
        fsspec, options = optional("fsspec", "remote"), self.options
        if url.startswith("http"):
            aiohttp = optional("aiohttp", "remote")
            patience = aiohttp.ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
            options = {**options, "client_kwargs": {"timeout": patience, **options.get("client_kwargs", {})}}
        elif module := {"s3": "s3fs", "gs": "gcsfs"}.get(url.partition(":")[0]):
            optional(module, module.removesuffix("fs"))
        return fsspec.core.url_to_fs(url, **options)

    def ask(self, method: str, url: str, **arguments: Any) -> Any:
        system, path = self.locate(url)
        if method != "cat_file":
            system.invalidate_cache()  # or a listing from earlier would hide a change
        return _retrying(url, lambda: getattr(system, method)(path, **arguments))

    def is_file(self, path: str) -> bool:
        if "*" in path or path.endswith("/"):
            return False
        try:
            info = self.ask("info", path)
        except FileNotFoundError:
            return False
        return info["type"] == "file" and not info.get("url", "").endswith("/")  # a web server redirects to a folder

    def walk(self, folder: str) -> list[str]:
        if "*" in folder:
            return []
        root = self.locate(folder)[1].rstrip("/") + "/"
        found = self.ask("find", folder.rstrip("/") + "/")
        return [path[len(root) :] for path in found if path.startswith(root) and not path.endswith("/")]

    def glob(self, pattern: str) -> list[str]:
        if not glob.has_magic(pattern):
            return []
        # A listing gives paths, not URLs, so each takes the pattern's place in the URL.
        before, _, after = pattern.rpartition(self.locate(pattern)[1].lstrip("/"))
        found = self.ask("glob", pattern, detail=True)
        return [before + path.lstrip("/") + after for path, info in found.items() if info["type"] == "file"]

    def file(self, path: str) -> File:
        return RemoteFile(self, path)

    def read(self, path: str) -> bytes:
        return self.ask("cat_file", path)


class RemoteFile(File):
    remote = True

    def __init__(self, storage: Remote, url: str) -> None:
        self.storage, self.path, self.name = storage, url, shown(url)
        self._first = self._stamp()
        if self.size is None:
            raise OSError(f"The server does not give the size of {self.name}, so it cannot be read in parts. Copy it.")

    def _stamp(self) -> tuple[Any, ...]:
        info = self.storage.ask("info", self.path)
        return tuple(info.get(field) for field in ("size", "ETag", "etag", "generation", "mtime", "Last-Modified"))

    def read(self, start: int, stop: int) -> bytes:
        stop, (system, path) = min(stop, self.size), self.storage.locate(self.path)

        def attempt() -> bytes:
            data = system.cat_file(path, start=start, end=stop)
            if len(data) == self.size:  # a server may ignore the range
                return data[start:stop]
            if len(data) != stop - start:
                self.check()
                raise OSError(f"got {len(data)} of {stop - start} bytes")
            return data

        return _retrying(self.path, attempt) if start < stop else b""

    def open(self, buffer_size: int = 2**13) -> IO[bytes]:
        return io.BufferedReader(_Reader(self), buffer_size)


class _Reader(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self.file, self.position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self.file.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        data = self.file.read(self.position, self.position + len(buffer))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)
