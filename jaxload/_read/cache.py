"""Computing data once, into plain `.npy` files. docs/cache.md gives the layout."""

import hashlib
import io
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree, offsets
from jaxload._progress import progress
from jaxload._read.data import Data, Dense, Guarded
from jaxload._read.files import File, is_litter, is_url, normal
from jaxload._read.foreign import as_ragged
from jaxload._read.npy import native, read_header
from jaxload._read.ragged import Ragged
from jaxload._read.source import Source, leaf_names, raw, size_in_bytes
from jaxload._threads import CORES, ahead

VERSION = 1
MANIFEST = "jaxload-cache.json"
_PROBES = 16
_CHUNK_BYTES = 8 * 2**20
_KINDS = ("dense", "array", "text", "bytes", "json")


def cache(data: Tree, path: Any) -> Source:
    """Compute `data` once into the folder `path`, and read it from there, memory-mapped.

    A cache whose length, leaves or a few recomputed rows differ from `data`'s is built again.

    Examples:
        >>> squares = jaxload.cache(jaxload.map_batches(range(100), np.square), "squares")
        >>> squares[[9]]
        array([81])
    """
    if is_url(normal(path)):
        raise ValueError("A cache is memory-mapped, so its path must be a local folder, not a URL.")
    source, folder = Data(data), Path(normal(path)).resolve()
    sample, digest = _probe(source)
    if (cached := _open(folder, sample, digest)) is not None:
        return cached
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _locked(folder.with_name(f".{folder.name}.lock")):
        if (cached := _open(folder, sample, digest)) is None:  # another process may have built it meanwhile
            if _probe(source)[1] != digest:
                raise ValueError(
                    "The data gives other values each time it is read, so a cache of it could never be checked. "
                    "Cache the fixed part, and add randomness afterwards with transform or host_transform."
                )
            _publish(source, folder, sample, digest)
            cached = _open(folder, sample, digest)
    assert cached is not None
    return cached


def _probe(source: Source) -> tuple[Tree, str]:
    """A few rows, evenly spread, and a digest of them and of the data's length."""
    n = len(source)
    sample = source.take(
        np.unique([(n - 1) * index // (_PROBES - 1) for index in range(_PROBES) if n]).astype(np.int64)
    )
    digest = hashlib.sha256(str(n).encode())
    for name, leaf in zip(leaf_names(sample), jax.tree.leaves(sample)):
        digest.update(name.encode())
        for array in _arrays(leaf, _kind(leaf), name).values():
            digest.update(f"{array.dtype.name}{array.shape}".encode() + array.tobytes())
    return sample, digest.hexdigest()


def _open(folder: Path, sample: Tree, digest: str) -> Source | None:
    """None if the cache is absent, stale or damaged."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    if manifest["version"] > VERSION:
        raise ValueError(f"{folder} is a cache of version {manifest['version']}. Upgrade jaxload, or use another path.")
    if manifest["digest"] != digest:
        return None
    try:
        leaves = [_column(folder, index, leaf, manifest["rows"]) for index, leaf in enumerate(manifest["leaves"])]
    except (FileNotFoundError, ValueError):
        return None
    return Data(jax.tree.structure(sample).unflatten(leaves))


def _column(folder: Path, index: int, leaf: dict[str, Any], n: int) -> Source:
    kind = _KINDS[_KINDS.index(leaf["kind"])]
    parts = ("values",) if kind == "dense" else ("values", "starts", "shapes")
    files, headers = [File(str(folder / f"{index}.{part}.npy")) for part in parts], []
    for file in files:
        with file.open() as stream:
            headers.append(read_header(stream, file.size, file.name))
    if leaf["dtype"]:
        headers[0] = headers[0]._replace(dtype=np.dtype(leaf["dtype"]))
    if headers[-1].shape[:1] != (n,):
        raise ValueError("The cache has lost rows.")

    def view() -> Source:
        for file in files[1:]:
            file.check()
        arrays = [header.view(file.map()) for file, header in zip(files, headers)]
        return Dense(*arrays) if kind == "dense" else Ragged(kind, *arrays)

    return Guarded(files[0], n, view)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    import fcntl

    with open(path, "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the system lets go if this process dies
        yield


def _publish(source: Source, folder: Path, sample: Tree, digest: str) -> None:
    if folder.exists():
        names = [name for name in os.listdir(folder) if not is_litter(name)] if folder.is_dir() else [folder.name]
        ours = (MANIFEST, ".values.npy", ".starts.npy", ".shapes.npy") if MANIFEST in names else ()
        if foreign := [name for name in names if not name.endswith(ours)]:
            raise FileExistsError(f"{folder} holds {foreign[0]}, which no cache wrote. Give the cache its own folder.")
    partial, stale = (folder.with_name(f".{folder.name}.{state}") for state in ("partial", "stale"))
    for left_over in partial, stale:
        shutil.rmtree(left_over, ignore_errors=True)
    try:
        partial.mkdir()
        _write(source, partial, sample, digest)
        for file in partial.iterdir():
            with open(file, "rb+") as stream:
                os.fsync(stream.fileno())
        if folder.exists():
            folder.rename(stale)
        partial.rename(folder)
    except OSError as error:
        error.add_note(f"The cache at {folder} was not written.")
        raise
    finally:
        for left_over in partial, stale:
            shutil.rmtree(left_over, ignore_errors=True)


def _write(source: Source, folder: Path, sample: Tree, digest: str) -> None:
    n, leaves = len(source), jax.tree.leaves(sample)
    row_bytes = sum(map(size_in_bytes, leaves)) // max(1, len(leaves[0]))
    step = min(max(1, _CHUNK_BYTES // max(1, row_bytes)), 2**16 if source.bulk else 1024)

    def chunks() -> Iterator[np.ndarray]:
        return (np.arange(start, min(start + step, n)) for start in range(0, n, step))

    for rows in chunks():  # a leaf that is mostly None or empty shows its type only further on
        if all(map(_shows_type, leaves)):
            break
        leaves = [old if _shows_type(old) else new for old, new in zip(leaves, jax.tree.leaves(source.take(rows)))]
    writers = [_Writer(folder, index, *pair) for index, pair in enumerate(zip(leaf_names(sample), leaves))]
    with progress("Caching", n) as advance:
        for batch in ahead(source.take, chunks(), min(CORES, 8), min(CORES, 8) + 1):
            for writer, leaf in zip(writers, jax.tree.structure(sample).flatten_up_to(batch)):
                writer.append(leaf)
            advance(step)
    manifest = {"version": VERSION, "rows": n, "digest": digest, "leaves": [writer.finish() for writer in writers]}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))


def _shows_type(leaf: np.ndarray) -> bool:
    return leaf.dtype != object or any(row is not None and getattr(row, "size", 1) for row in leaf.flat)


def _kind(leaf: np.ndarray) -> str:
    if leaf.dtype.kind not in ("OTUS" if leaf.ndim == 1 else "OT"):
        return "dense"
    first = next((row for row in leaf.ravel() if row is not None), None)
    if isinstance(first, np.ndarray) and first.dtype.kind not in "OUST":
        return "array"
    return "text" if isinstance(first, str) else "bytes" if isinstance(first, bytes) else "json"


def _arrays(leaf: np.ndarray, kind: str, name: str) -> dict[str, np.ndarray]:
    """What is stored for some rows of a leaf. Starts count from these rows."""
    if kind == "dense":
        return {"values": native(leaf)}
    try:
        if leaf.ndim != 1:
            raise TypeError(f"it has objects along {leaf.ndim} axes")
        if kind == "array":
            rows = as_ragged(leaf)
            shapes = np.array([row.shape for row in rows], np.int64)
            values = np.concatenate([row.ravel() for row in rows if row.size] or [rows[0].ravel()], casting="no")
            column = Ragged(kind, native(values), offsets(shapes.prod(axis=1))[:-1], shapes)
        elif kind == "json":
            column = Ragged.of_bytes(kind, [json.dumps(row, default=np.ndarray.tolist).encode() for row in leaf])
        else:
            encode: Any = str.encode if kind == "text" else bytes.__bytes__
            column = Ragged.of_bytes(kind, [None if row is None else encode(row) for row in leaf])
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} cannot be cached ({error}). Its rows must be all arrays of one dtype and rank, all strings, all "
            "bytes, or JSON values."
        ) from None
    return {"values": column.values, "starts": column.starts, "shapes": column.shapes}


class _Writer:
    """One leaf's files. Each begins as an empty array's, and its header gets the true length at the end."""

    def __init__(self, folder: Path, index: int, name: str, sample: np.ndarray) -> None:
        self.name, self.kind = name, _kind(sample)
        self.like = {part: array[:0] for part, array in _arrays(sample, self.kind, name).items()}
        self.paths = {part: folder / f"{index}.{part}.npy" for part in self.like}
        self.counts = dict.fromkeys(self.like, 0)
        for part, path in self.paths.items():
            path.write_bytes(self._header(part))

    def append(self, leaf: np.ndarray) -> None:
        arrays = _arrays(leaf, self.kind, self.name)
        if "starts" in arrays:
            arrays["starts"] = arrays["starts"] + self.counts["values"]
        for part, array in arrays.items():
            like = self.like[part]
            if array.size and (array.shape[1:] != like.shape[1:] or not np.can_cast(array.dtype, like.dtype)):
                raise ValueError(
                    f"{self.name} has {like.dtype}{list(like.shape[1:])} in some rows and {array.dtype}"
                    f"{list(array.shape[1:])} in others. Give it one dtype and shape, or make it ragged."
                )
            with open(self.paths[part], "ab") as stream:
                stream.write(raw(array.astype(like.dtype, copy=False)))
            self.counts[part] += len(array)

    def finish(self) -> dict[str, Any]:
        for part, path in self.paths.items():
            with open(path, "rb+") as stream:
                stream.write(self._header(part))
        return {"name": self.name, "kind": self.kind, "dtype": _foreign_name(self.like["values"].dtype)}

    def _header(self, part: str) -> bytes:
        like, stream = self.like[part], io.BytesIO()
        descr = f"|V{like.itemsize}" if _foreign_name(like.dtype) else np.lib.format.dtype_to_descr(like.dtype)
        # NumPy pads a header so that the first axis can grow without moving the data.
        fields = {"descr": descr, "fortran_order": False, "shape": (self.counts[part], *like.shape[1:])}
        np.lib.format.write_array_header_2_0(stream, fields)
        return stream.getvalue()


def _foreign_name(dtype: np.dtype) -> str | None:
    """The name of a dtype such as bfloat16, which `.npy` can hold only as raw bytes."""
    return dtype.name if dtype.isbuiltin == 2 else None
