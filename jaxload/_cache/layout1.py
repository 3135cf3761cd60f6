"""Opening caches in layout 1."""

import ast
import contextlib
import hashlib
import json
import os
import re
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree, leaf_names, offsets
from jaxload._cache.layout import MANIFEST, Folder
from jaxload._cache.readers import CachedArray, CachedRagged, Origins
from jaxload._formats.npy import read_header
from jaxload._source.data import Data
from jaxload._source.ragged import Ragged
from jaxload._source.reader import Mapped, Reader
from jaxload._source.spec import OBJECTS, LeafSpec, column_spec, native, ragged_spec
from jaxload._source.stored import Part, StoredArray
from jaxload._source.sweep import sweep

_PROBES = 16


def open_if_fresh(folder: Folder, manifest: dict[str, Any], source: Reader) -> Reader | None:
    """Such a cache knows its data only by its length and a few rows, and by the time at which it was written."""
    n = len(source)
    sample = source.take(np.unique([(n - 1) * at // (_PROBES - 1) for at in range(_PROBES) if n]).astype(np.int64))
    try:
        if manifest["digest"] != _digest(n, sample):
            return None
        cached = open_whole(folder, manifest, jax.tree.structure(sample), source)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    written = f"{folder.path}/{MANIFEST}"
    if os.path.exists(written) and any(
        os.path.exists(path) and os.path.getmtime(path) > os.path.getmtime(written) for path in source.paths
    ):
        if not all(sweep("Checking", source, lambda rows, batch: _digest(n, batch) == _digest(n, cached.take(rows)))):
            return None
        with contextlib.suppress(OSError):  # so that the next call need not compare them again
            os.utime(written)
    return cached


def _digest(n: int, batch: Tree) -> str:
    hasher = hashlib.sha256(str(n).encode())
    for name, leaf in zip(leaf_names(batch), jax.tree.leaves(batch)):
        hasher.update(name.encode())
        for array in _as_stored(leaf):
            hasher.update(f"{array.dtype.name}{array.shape}".encode() + array.tobytes())
    return hasher.hexdigest()


def _as_stored(leaf: np.ndarray) -> list[np.ndarray]:
    if leaf.dtype.kind not in ("OTUS" if leaf.ndim == 1 else "OT"):
        return [leaf.astype(native(leaf.dtype), copy=False)]
    first = next((row for row in leaf if row is not None), None)
    if isinstance(first, np.ndarray) and first.dtype.kind not in "OUST":
        rows = list(map(np.asarray, leaf))
        shapes = np.array([row.shape for row in rows], np.int64)
        values = np.concatenate([row.ravel() for row in rows if row.size] or [rows[0].ravel()])
        return [values, offsets(shapes.prod(axis=1))[:-1], shapes]
    if isinstance(first, str | bytes):
        encoded = [row.encode() if isinstance(row, str) else row for row in leaf]
    else:
        encoded = [json.dumps(row, default=np.ndarray.tolist).encode() for row in leaf]
    column = Ragged.of_bytes("bytes", encoded)
    return [column.values, column.starts, column.shapes]


def open_whole(folder: Folder, manifest: dict[str, Any], structure: Any = None, source: Reader | None = None) -> Reader:
    origins = Origins([folder.name], [manifest["rows"]], source, False)
    leaves = [_leaf(folder, index, leaf, manifest["rows"], origins) for index, leaf in enumerate(manifest["leaves"])]
    paths = [re.findall(r"\[(\d+|'(?:[^'\\]|\\.)*'|\"[^\"]*\")\]|\.(\w+)", leaf["name"]) for leaf in manifest["leaves"]]
    tree = _nested(paths, leaves) if structure is None else structure.unflatten(leaves)
    return Data.of(tree)


def _nested(paths: list[list[tuple[str, str]]], leaves: list[Reader]) -> Tree:
    """A pytree from names such as `data['x'][0]`. Keys that count from 0 make a tuple."""
    if not paths[0]:
        return leaves[0]
    children: dict[Any, tuple[list[Any], list[Reader]]] = {}
    for ((key, field), *rest), leaf in zip(paths, leaves):
        below = children.setdefault(field or ast.literal_eval(key), ([], []))
        below[0].append(rest)
        below[1].append(leaf)
    tree = {key: _nested(*below) for key, below in children.items()}
    return tuple(tree.values()) if list(tree) == list(range(len(tree))) else tree


def _leaf(folder: Folder, index: int, leaf: dict[str, Any], rows: int, origins: Origins) -> Reader:
    def part(what: str, dtype: str | None = None) -> tuple[Part, tuple[int, ...]]:
        (file,) = folder.storage.files([f"{folder.path}/{index}.{what}.npy"])
        with file.open(2**9) as stream:
            header = read_header(stream, file.size, file.name, raw_bytes=True)
        if header.shape[0] != rows and (what != "values" or leaf["kind"] == "dense"):
            raise ValueError(f"{file.name} has lost rows. Build the cache again.")
        return Part(file, header.offset, header.shape[0], np.dtype(dtype or header.dtype)), header.shape[1:]

    values, shape = part("values", leaf["dtype"])
    if leaf["kind"] not in ("array", "text", "bytes", "json"):
        return CachedArray([values], shape, values.dtype, origins, 0)
    columns = [StoredArray([each], own, each.dtype) for each, own in (part("starts"), part("shapes"))]
    spans = Mapped(Data.of(columns), np.column_stack, LeafSpec((1 + columns[1].spec.shape[0],), np.dtype(np.int64)))
    first_rows = np.arange(min(rows, _PROBES))
    inner = tuple(columns[1][0][1:].tolist()) if rows else ()
    spec = ragged_spec(values.dtype, inner) if leaf["kind"] == "array" else OBJECTS
    reader = CachedRagged([values], [rows], [leaf["kind"]], spans, [], spec, origins, 0)
    if leaf["kind"] == "json":  # lists of numbers were stored so, and can be packed
        reader.spec = column_spec(reader.take(first_rows))  # type: ignore[assignment]
    return reader
