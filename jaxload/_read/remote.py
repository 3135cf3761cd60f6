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
        self._systems: dict[str, Any] = {}

    def system(self, url: str) -> Any:
        origin = "/".join(url.split("/")[:3])
        if origin not in self._systems:
            fsspec, options = optional("fsspec", "remote"), self.options
            if url.startswith("http"):
                aiohttp = optional("aiohttp", "remote")
                patience = aiohttp.ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
                options = {**options, "client_kwargs": {"timeout": patience, **options.get("client_kwargs", {})}}
            elif module := {"s3": "s3fs", "gs": "gcsfs"}.get(url.partition(":")[0]):
                optional(module, module.removesuffix("fs"))
            self._systems[origin] = fsspec.core.url_to_fs(url, **{"use_listings_cache": False, **options})[0]
        return self._systems[origin]

    def is_file(self, path: str) -> bool:
        if "*" in path or path.endswith("/"):
            return False
        try:
            return self.info(path)["type"] == "file"
        except FileNotFoundError:
            return False

    def info(self, url: str) -> dict[str, Any]:
        system = self.system(url)
        return _retrying(url, lambda: system.info(url))

    def walk(self, folder: str) -> list[str]:
        if "*" in folder:
            return []
        system = self.system(folder)
        root = system._strip_protocol(folder).rstrip("/") + "/"
        found = _retrying(folder, lambda: system.find(folder))
        return [path[len(root) :] for path in found if path.startswith(root) and not path.endswith("/")]

    def glob(self, pattern: str) -> list[str]:
        if not glob.has_magic(pattern):
            return []
        system = self.system(pattern)
        found = _retrying(pattern, lambda: system.glob(pattern, detail=True))
        # A listing drops the scheme, and for some schemes the host.
        origin = pattern[: pattern.rindex(system._strip_protocol(pattern).lstrip("/"))]
        return [origin + path.lstrip("/") for path, info in found.items() if info["type"] == "file"]

    def file(self, path: str) -> File:
        return RemoteFile(self, path)

    def read(self, path: str) -> bytes:
        system = self.system(path)
        return _retrying(path, lambda: system.cat_file(path))


class RemoteFile(File):
    remote = True

    def __init__(self, storage: Remote, url: str) -> None:
        self.storage, self.path, self.name = storage, url, shown(url)
        self._first = self._stamp()
        if self.size is None:
            raise OSError(f"The server does not give the size of {self.name}, so it cannot be read in parts. Copy it.")

    def _stamp(self) -> tuple[Any, ...]:
        info = self.storage.info(self.path)
        return tuple(info.get(field) for field in ("size", "ETag", "etag", "generation", "mtime", "Last-Modified"))

    def read(self, start: int, stop: int) -> bytes:
        stop, system = min(stop, self.size), self.storage.system(self.path)

        def attempt() -> bytes:
            data = system.cat_file(self.path, start=start, end=stop)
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
