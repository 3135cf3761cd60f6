"""Files at URLs, through fsspec."""

import asyncio
import contextlib
import copy
import email.utils
import functools
import io
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import IO, Any

from jaxload._checks import optional
from jaxload._faults import StorageError
from jaxload._process import per_process, process_wide
from jaxload._storage.clients import IN_FLIGHT, Changed, Client, HuggingFace, client_for
from jaxload._storage.disk import partial_name
from jaxload._storage.files import File
from jaxload._storage.paths import shown
from jaxload._storage.streams import FETCH_BYTES, InPieces, Reply, Stream, early

PAUSES = (0.1, 0.5, 2.0)  # seconds before each new try
_FINAL = (FileNotFoundError, PermissionError, NotADirectoryError, ImportError, TypeError, MemoryError)

_in_flight = process_wide(lambda: asyncio.Semaphore(IN_FLIGHT))


class NotFound(StorageError, FileNotFoundError):
    """Nothing is at a URL."""


class Forbidden(StorageError, PermissionError):
    """The server does not let these credentials at a URL."""


def _at_once[T, R](ask: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
    return _begin(ask, items)()


def _begin[T, R](ask: Callable[[T], Awaitable[R]], items: Sequence[T]) -> Callable[[], list[R]]:
    """Start `ask(item)` for many items. The result waits for them all, and raises the earliest item's error."""
    results: list[Any] = [None] * len(items)
    indices, errors = iter(range(len(items))), dict[int, Exception]()

    async def work() -> None:
        while not errors and (index := next(indices, None)) is not None:
            try:
                results[index] = await ask(items[index])
            except Exception as error:
                errors[index] = error

    async def everything() -> None:
        await asyncio.gather(*(work() for _ in items[:IN_FLIGHT]))

    def wait() -> list[R]:
        done.result()
        if errors:
            raise errors[min(errors)]
        return results

    done = asyncio.run_coroutine_threadsafe(everything(), optional("fsspec.asyn", "remote").get_loop())
    weakref.finalize(wait, done.cancel).atexit = False  # as when a stream that asked early is closed
    return wait


async def _retrying[T](url: str, attempt: Callable[[], Awaitable[T]], verb: str = "read") -> T:
    for pause in (*PAUSES, None):
        try:
            async with _in_flight():
                return await attempt()
        except (Changed, StorageError):
            raise
        except Exception as error:
            # fsspec's HTTP client reports any failure to reach a file as its absence.
            cause = (error.__cause__ or error) if "http" in url.partition("://")[0] else error
            status = getattr(cause, "status", None)
            final = isinstance(cause, _FINAL) or (isinstance(status, int) and status < 500 and status not in (408, 429))
            if final or pause is None:
                failure = _failure(url, verb, cause, status)
                break
        await asyncio.sleep(pause)
    raise failure  # out here, it does not carry the client's error along


def _failure(url: str, verb: str, cause: BaseException, status: Any) -> StorageError:
    discreet = url != shown(url)  # the client's words may hold the URL's secrets
    reason = type(cause).__name__ + (f" {status}" if status else "") + ("" if discreet else f": {cause}")
    kind = Forbidden if isinstance(cause, PermissionError) or status == 403 else StorageError
    kind = NotFound if isinstance(cause, FileNotFoundError) or status == 404 else kind
    failure = kind(f"{shown(url)} cannot be {verb} ({reason}). Check the URL, the server and storage_options.")
    failure.__cause__ = None if discreet else cause
    return failure


class Remote:
    """Listing, reading and writing by URL, with the methods of `Disk`."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._commits: dict[str, str] = {}  # for the Hub: how each URL seen so far begins, and the same at a commit

    @per_process
    def _clients(self) -> dict[Any, Client]:
        return {}

    @per_process
    def _listed(self) -> dict[str, dict[str, Any]]:
        """What listings have said of files, which saves a request for each."""
        return {}

    def locate(self, url: str) -> tuple[Client, str]:
        """The URL's client, and its path there."""
        first, _, rest = url.partition("::")
        place = (first.partition("://")[0], rest) if rest else tuple(url.split("/", 3)[:3])
        if place not in self._clients:
            try:
                self._clients[place] = client_for(url, self._options)
            except OSError as error:  # an archive is opened at once
                raise _failure(url, "read", error, None) from None
        client = self._clients[place]
        return client, client.path(self._pinned(client, url) if isinstance(client, HuggingFace) else url)

    def _pinned(self, client: HuggingFace, url: str) -> str:
        if (start := next((start for start in self._commits if f"{url}/".startswith(start)), None)) is None:
            (pinned,) = _at_once(lambda _: _retrying(url, lambda: client.on_thread(lambda: client.pinned(url))), [url])
            inside = len(pinned.partition("@")[2].partition("/")[2].rstrip("/"))
            start, repository = (f"{each.rstrip('/')[: -inside or None].rstrip('/')}/" for each in (url, pinned))
            self._commits[start] = repository
        return self._commits[start] + url[len(start) :]

    def ask(self, method: str, urls: Sequence[str], **options: Any) -> list[Any]:
        """Call a method of the file system for each URL."""
        located = [(url, *self.locate(url)) for url in urls]
        for client in {client for _, client, _ in located} if method != "cat_file" else ():
            client.forget()
        return _at_once(lambda at: _retrying(at[0], lambda: at[1].call(method, at[2], **options)), located)

    def is_file(self, path: str) -> bool:
        if "*" in shown(path) or path.endswith("/"):
            return False
        try:
            (info,) = self.ask("info", [path])
        except FileNotFoundError:
            return False
        self._listed[path] = info
        return info["type"] == "file" and not info.get("url", "").endswith("/")  # a web server redirects to a folder

    def names(self, folder: str) -> list[str]:
        try:
            (found,) = self.ask("ls", [folder.rstrip("/") + "/"], detail=False)
        except StorageError as error:
            if isinstance(error, NotFound) or folder.startswith("http"):  # a web server need not list its folders
                return []
            raise
        return [name.rstrip("/").rpartition("/")[2] for name in found if name.rstrip("/") != self.locate(folder)[1]]

    def walk(self, folder: str) -> list[str]:
        if "*" in folder:
            return []
        folder, root = folder.rstrip("/") + "/", self.locate(folder)[1].rstrip("/") + "/"
        try:
            (found,) = self.ask("find", [folder], detail=True)
        except NotFound:
            return []
        names = {path[len(root) :]: info for path, info in found.items() if path.startswith(root)}
        self._listed.update((folder + name, info) for name, info in names.items())
        return [name for name in names if name and not name.endswith("/")]

    def glob(self, pattern: str) -> dict[str, bool]:
        if shown(pattern) != pattern and "?" in pattern:  # a query is no pattern
            return {}
        # A listing gives paths, not URLs. Each takes the place of the part of the URL that the pattern's path ends in.
        path, (found,) = self.locate(pattern)[1], self.ask("glob", [pattern], detail=True)
        fixed = path[: min(path.find(char) % (len(path) + 1) for char in "*?[")].rfind("/") + 1
        before, _, after = pattern.rpartition(path[fixed:])
        urls = {before + match[fixed:] + after: info for match, info in found.items()}
        self._listed.update(urls)
        return {url: info["type"] != "file" for url, info in urls.items()}

    def files(self, paths: Sequence[str]) -> list[File]:
        unknown = [url for url in paths if self._listed.get(url, {}).get("size") is None]
        infos = self._listed | dict(zip(unknown, self.ask("info", unknown)))
        self._listed.clear()
        return [RemoteFile(self, url, infos[url], False) for url in paths]

    def fixed(self, path: str, size: int) -> File:
        return RemoteFile(self, path, {"size": size}, True)

    def sizes(self, folder: str) -> dict[str, int]:
        return {name: self._listed.pop(f"{folder}/{name}")["size"] for name in self.walk(folder)}

    def read_all(self, paths: Sequence[str]) -> list[bytes]:
        return self.ask("cat_file", paths)

    def write(self, path: str, pieces: Iterable[Any]) -> None:
        """Write a file whole or not at all. Each try goes through `pieces` again."""
        client, target = self.locate(path)
        folder, _, name = target.rpartition("/")
        first = target if client.atomic_writes else f"{folder}/{partial_name(name)}"

        def attempt() -> None:
            if not client.atomic_writes:
                client.system.makedirs(folder, exist_ok=True)
            stream = client.system.open(first, "wb")
            try:
                for piece in pieces:
                    stream.write(piece)
            except BaseException:
                with contextlib.suppress(Exception):  # closing would publish half of the file
                    stream.discard()
                    stream.closed = True
                raise
            stream.close()
            if first != target:
                with contextlib.suppress(FileNotFoundError):  # not every file system renames over a file
                    client.system.rm_file(target)
                client.system.mv(first, target)

        _at_once(lambda _: _retrying(path, lambda: client.on_thread(attempt), "written"), [path])

    def remove(self, paths: Sequence[str]) -> None:
        async def remove(at: tuple[str, Client, str]) -> None:
            with contextlib.suppress(NotFound):
                await _retrying(at[0], lambda: at[1].call("rm_file", at[2]), "removed")

        _at_once(remove, [(url, *self.locate(url)) for url in paths])


class RemoteFile(File):
    """A file at a URL. If it is `immutable`, its name fixes its contents, and its version is not watched."""

    remote = True
    _ignores_ranges: bool | None = None  # until a part of it has been asked for
    _whole: Reply | None = None  # a request for all of it, if that is `begun`

    def __init__(self, storage: Remote, url: str, info: dict[str, Any], immutable: bool) -> None:
        self._storage, self.path, self.name, self.size = storage, url, shown(url), info.get("size")  # type: ignore[assignment]
        self._immutable, self.version = immutable, None if immutable else storage.locate(url)[0].version(info)
        if self.size is None:
            raise StorageError(f"The server does not give the size of {self.name}, so it has no parts. Copy it.")

    @per_process
    def located(self) -> tuple[Client, str]:
        return self._storage.locate(self.path)

    @property
    def needs_check(self) -> bool:
        return not (self._immutable or self.located[0].proves_version)

    def check(self) -> None:
        check_all([self] if self.needs_check else [])

    def settle(self) -> None:
        if str(self.version).endswith(" GMT"):  # Last-Modified counts whole seconds
            wait = email.utils.parsedate_to_datetime(self.version).timestamp() + 1 - time.time()
            time.sleep(wait if 0 < wait <= 1 else 0)

    def read(self, start: int, stop: int) -> bytes:
        (data,) = read_ranges([(self, start, min(stop, self.size))])
        return data[start:stop] if len(data) == self.size else data

    def serves_ranges(self) -> bool:
        """Only a plain web server may give the whole file in place of a part."""
        if self._ignores_ranges is None and "http" in self.path[:5]:
            self.read(0, 1)
        return not self._ignores_ranges

    def open(self, buffer_size: int = 2**13, through: bool = False) -> IO[bytes]:
        return io.BufferedReader((InPieces if through else Stream)(self.size, self._ask), buffer_size)

    def _ask(self, start: int, stop: int) -> Reply:
        if self._whole:
            return self._whole
        replies = _begin_ranges([(self, start, stop)])
        return lambda: replies()[0]

    def begun(self) -> File:
        if self.size > FETCH_BYTES:
            return self
        file = copy.copy(self)
        file._whole = early(self._ask, 0, self.size)
        return file

    def fetched(self, spans: Iterable[tuple[int, int]]) -> io.RawIOBase:
        """A stream that has these spans at hand."""
        stream = Stream(self.size, self._ask)
        stream.expect([(0, self.size)] if self._ignores_ranges else spans)
        return stream


def check_all(files: Sequence[RemoteFile]) -> None:
    for file, info in zip(files, files[0]._storage.ask("info", [file.path for file in files]) if files else ()):
        if info.get("size") != file.size or (not file._immutable and file.located[0].version(info) != file.version):
            raise file.changed()


def read_ranges(ranges: Sequence[tuple[RemoteFile, int, int]]) -> list[bytes]:
    """Fetch many ranges at once. A server that ignores ranges gives a whole file in place of one."""
    return _begin_ranges(ranges)()


def _begin_ranges(ranges: Sequence[tuple[RemoteFile, int, int]]) -> Callable[[], list[bytes]]:
    async def attempt(file: RemoteFile, client: Client, path: str, start: int, stop: int) -> bytes:
        data = await client.read(path, start, stop, file.size, file.version) if start < stop else b""
        if len(data) not in (max(0, stop - start), file.size):
            raise OSError(f"got {len(data)} of {stop - start} bytes")
        if 0 < stop - start < file.size:
            file._ignores_ranges = len(data) == file.size
        return data

    async def read(job: tuple[RemoteFile, Client, str, int, int]) -> bytes:
        try:
            return await _retrying(job[0].path, functools.partial(attempt, *job))
        except Changed:
            raise job[0].changed() from None

    def wait() -> list[bytes]:
        try:
            return replies()
        except NotFound:  # as is a generation that has been replaced
            check_all(list(dict.fromkeys(file for file, _, _ in ranges)))
            raise

    replies = _begin(read, [(file, *file.located, start, stop) for file, start, stop in ranges])
    return wait
