"""What differs between the file systems of fsspec: how to open one, and how a read proves a file's version."""

import asyncio
import contextlib
import functools
import inspect
import re
import threading
import time
import urllib.parse
from collections.abc import Callable
from typing import Any

from jaxload._checks import optional
from jaxload._process import process_wide
from jaxload._threads import Threads

IN_FLIGHT = 128  # requests, for the whole process
STALL_SECONDS = 30
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "Last-Modified", "mtime", "modificationTime")
_SIGNED_SECONDS = 600

# For clients that block. These threads run no code of the user's.
_blocking = process_wide(lambda: Threads(IN_FLIGHT // 2, name="jaxload-storage"))


class Changed(Exception):
    """The reply came from another version of the file."""


class Client:
    """Any file system. Its methods that await run on fsspec's event loop.

    Attributes:
        proves_version: Whether `read` raises for a changed file. Otherwise the caller must check afterwards.
        atomic_writes: Whether a file that is being written stays unseen until it is closed.
    """

    proves_version = atomic_writes = False

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self.system = optional("fsspec", "remote").core.url_to_fs(url, **options)[0]
        # An archive is one stream, which its members take turns at.
        self._turn: Any = threading.Lock() if hasattr(self.system, "dir_cache") else contextlib.nullcontext()

    def path(self, url: str) -> str:
        first, _, rest = url.partition("::")
        return self.system._strip_protocol(first if "://" in first else rest)

    def version(self, info: dict[str, Any]) -> Any:
        return next((str(info[field]) for field in _VERSION_FIELDS if info.get(field)), None)

    def forget(self) -> None:
        """Drop earlier listings, which would hide a change."""
        self.system.invalidate_cache()

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        if self.system.async_impl:
            return await getattr(self.system, f"_{method}")(*arguments, **options)
        return await self.on_thread(functools.partial(getattr(self.system, method), *arguments, **options))

    async def on_thread(self, fn: Callable[[], Any]) -> Any:
        done = asyncio.get_running_loop().create_future()

        def job() -> None:
            settle: Any
            try:
                with self._turn:
                    settle = functools.partial(done.set_result, fn())
            except Exception as error:
                settle = functools.partial(done.set_exception, error)
            done.get_loop().call_soon_threadsafe(lambda: done.cancelled() or settle())

        _blocking().submit(job)
        return await done

    async def read(self, path: str, start: int, stop: int, size: int, version: Any) -> bytes:
        return await self.call("cat_file", path, start=start, end=stop)


class Http(Client):
    """A web server."""

    proves_version = True

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        super().__init__(url, _http_options(options))

    def path(self, url: str) -> str:
        return _quoted(url)

    async def read(self, path: str, start: int, stop: int, size: int, version: Any) -> bytes:
        return await _get_range(self.system, path, start, stop, size, version)


class S3(Client):
    """Amazon's S3, or a server like it. Ranges go through signed URLs, which take a fraction of botocore's time."""

    proves_version = atomic_writes = True

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        optional("s3fs", "s3")
        config = {"max_pool_connections": IN_FLIGHT, "signature_version": "s3v4", **options.get("config_kwargs", {})}
        super().__init__(url, {"max_concurrency": 1, **options, "config_kwargs": config})
        self._web = optional("fsspec", "remote").filesystem("http", **_http_options({}))
        self._signed: dict[str, tuple[float, str]] = {}
        # Signed URLs ignore a proxy, a certificate and the like, so then only botocore is used.
        plain = {"key", "secret", "token", "profile", "anon", "endpoint_url", "region_name", "client_kwargs"}
        self._signing = {*options, *options.get("client_kwargs", {})} <= plain and not _proxied()

    async def read(self, path: str, start: int, stop: int, size: int, version: Any) -> bytes:
        if self._signing:
            try:
                if (signed := self._signed.get(path)) is None or signed[0] < time.time():
                    url = await self.call("url", path, 2 * _SIGNED_SECONDS)
                    signed = self._signed[path] = time.time() + _SIGNED_SECONDS, url
                return await _get_range(self._web, signed[1], start, stop, size, version)
            except Changed:
                raise
            except Exception as error:  # botocore finds the region, renews credentials, or says what is wrong
                self._signed.pop(path, None)
                self._signing = getattr(error, "status", None) not in (301, 307, 400)
        bucket, key, pinned = self.system.split_path(path)
        chosen = {"Bucket": bucket, "Key": key, **self.system.req_kw, **({"VersionId": pinned} if pinned else {})}
        reply = await self.call("call_s3", "get_object", Range=f"bytes={start}-{stop - 1}", **chosen)
        async with reply["Body"]:
            _check_reply(
                {"ETag": reply["ETag"], "Content-Range": reply.get("ContentRange")}, start, stop, size, version
            )
            return await reply["Body"].read()


class Gcs(Client):
    """Google Cloud Storage, where a read can name the generation of an object."""

    atomic_writes = True

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        optional("gcsfs", "gcs")
        super().__init__(url, options)
        self.proves_version = "generation" in inspect.signature(self.system.url).parameters

    def version(self, info: dict[str, Any]) -> Any:
        return info.get("generation")

    async def read(self, path: str, start: int, stop: int, size: int, version: Any) -> bytes:
        pinned = {"generation": version} if self.proves_version else {}
        return await self.call("cat_file", path, start=start, end=stop, **pinned)


class HuggingFace(Client):
    """The Hugging Face Hub. Each repository is read at the commit that it had when first seen."""

    proves_version = True

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._hub = optional("huggingface_hub", "hf")
        super().__init__(url, options)

    def pinned(self, url: str) -> str:
        """`url` at a commit."""
        found = self.system.resolve_path(self.path(url))
        if not hasattr(found, "revision") or re.fullmatch("[0-9a-f]{40}", found.revision):
            return url
        api = self._hub.HfApi(endpoint=self.system.endpoint, token=self.system.token)
        commit = api.repo_info(found.repo_id, repo_type=found.repo_type, revision=found.revision).sha
        kind = "" if found.repo_type == "model" else f"{found.repo_type}s/"
        return f"hf://{kind}{found.repo_id}@{commit}/{found.path_in_repo}"

    def forget(self) -> None:
        pass  # a commit never changes, and the Hub limits calls

    async def read(self, path: str, start: int, stop: int, size: int, version: Any) -> bytes:
        def read() -> bytes:
            with self.system.open(path, cache_type="none") as stream:  # `cat_file` would read 5 MiB ahead
                stream.seek(start)
                return stream.read(stop - start)

        return await self.on_thread(read)


def client_for(url: str, options: dict[str, Any]) -> Client:
    known = {"http": Http, "https": Http, "s3": S3, "s3a": S3, "gs": Gcs, "gcs": Gcs, "hf": HuggingFace}
    return known.get("" if "::" in url else url.partition("://")[0], Client)(url, options)


def _proxied() -> bool:
    import urllib.request

    return bool(urllib.request.getproxies().keys() & {"http", "https", "all"})


def _quoted(url: str) -> str:
    """Escape what a URL cannot hold, and leave the escapes that it has: a signature may cover them."""
    return urllib.parse.quote(re.sub("%(?![0-9a-fA-F]{2})", "%25", url), safe="%/:?&=@!$'()*+,;[]~")


def _http_options(options: dict[str, Any]) -> dict[str, Any]:
    patience = optional("aiohttp", "remote").ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
    session = {"timeout": patience, **options.get("client_kwargs", {})}
    return {"encoded": True, "get_client": _session, **options, "client_kwargs": session}


async def _session(loop: Any = None, **options: Any) -> Any:
    aiohttp = optional("aiohttp", "remote")
    return aiohttp.ClientSession(connector=options.pop("connector", None) or aiohttp.TCPConnector(limit=0), **options)


async def _get_range(web: Any, url: str, start: int, stop: int, size: int, version: Any) -> bytes:
    """Ask for some bytes. A server that ignores ranges gives them all."""
    headers = {**web.kwargs.get("headers", {}), "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    options = {**web.kwargs, "headers": headers, "auto_decompress": False}
    async with (await web.set_session()).get(web.encode_url(url), **options) as reply:
        reply.raise_for_status()
        _check_reply(reply.headers, start, stop, size, version)
        return await reply.read()


def _check_reply(headers: Any, start: int, stop: int, size: int, version: Any) -> None:
    span, _, total = (headers.get("Content-Range") or "").partition("/")
    stated = headers.get("ETag") or headers.get("Last-Modified")
    if total not in ("", "*", str(size)) or (stated and version and stated.strip('W/"') != version.strip('W/"')):
        raise Changed
    if span not in ("", f"bytes {start}-{stop - 1}"):
        raise OSError(f"asked for bytes {start}-{stop - 1}, and got {span}")
