"""From batches to the files of one part."""

import hashlib
import io
import json
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree, extremes, offsets, raw
from jaxload._source.ragged import Ragged, sizes_of
from jaxload._source.spec import LeafSpec, all_like, conform, empty_row, native

_SPOOLED_BYTES = 2**26  # of a leaf stay in memory until its part is written; the rest waits on temporary disk
_SMALL_TYPES = [np.dtype(name) for name in ("u1", "<u2", "<i2", "<i4", "<u4")]


def encode(column: np.ndarray, leaf: LeafSpec, name: str) -> np.ndarray | Ragged:
    """Some rows of a leaf as they are stored: an array, or rows end to end."""
    if not leaf.ragged and column.dtype.kind not in "OT":
        return column.astype(native(column.dtype), copy=False)
    try:
        if column.ndim != 1:
            raise TypeError(f"it has objects along {column.ndim} axes")
        rows = column.tolist()
        if not leaf.ragged:
            kinds = set(map(type, rows)) - {type(None)}
            if kinds <= {str} and (text := _utf8(rows)):
                return text
            return Ragged.of_bytes("bytes", rows) if kinds == {bytes} else as_json(rows)
        if leaf.dtype is None or set(map(type, rows)) != {np.ndarray} or not all_like(rows, leaf):
            rows = [conform(row, leaf) for row in rows]
        shapes = np.array([row.shape for row in rows], np.int64).reshape(len(rows), len(leaf.shape))
        filled = [row.ravel() for row in rows if row.size] if shapes.shape[1] > 1 or leaf.dtype is None else rows
        values = np.concatenate(filled or [empty_row(leaf).ravel()], casting="no")
        return Ragged("array", values, offsets(sizes_of(shapes))[:-1], shapes)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} cannot be cached: a row {str(error).removeprefix('a row ')}. Its rows must be all arrays of one "
            "dtype and rank, all bytes, or strings and other values that JSON gives back as they are."
        ) from None


def _utf8(rows: list[Any]) -> Ragged | None:
    try:
        return Ragged.of_bytes("text", [None if row is None else row.encode() for row in rows])
    except UnicodeEncodeError:
        return None


def as_json(rows: Iterable[Any]) -> Ragged:
    texts = []
    for row in rows:
        text = json.dumps(row, default=np.generic.item)
        if (back := json.loads(text)) != row and repr(back) != repr(row):  # NaN equals nothing
            raise ValueError(f"is {row!r:.60}, which JSON would change")
        texts.append(None if row is None else text.encode())
    return Ragged.of_bytes("json", texts)


def dtype_to_json(dtype: np.dtype) -> Any:
    """`.npy` holds a dtype such as bfloat16 only as raw bytes, so that goes by its name."""
    return dtype.name if dtype.isbuiltin == 2 else np.lib.format.dtype_to_descr(dtype)


def dtype_from_json(text: Any) -> np.dtype:
    def tuples(fields: Any) -> Any:
        return (
            fields
            if isinstance(fields, str)
            else [(name, tuples(kind), *map(tuple, rest)) for name, kind, *rest in fields]
        )

    return np.lib.format.descr_to_dtype(tuples(text))


class NpyFile:
    """The bytes of a `.npy` file, in pieces that can be gone through again."""

    def __init__(self, dtype: np.dtype, shape: tuple[int, ...], blocks: Any) -> None:
        descr = f"|V{dtype.itemsize}" if dtype.isbuiltin == 2 else np.lib.format.dtype_to_descr(dtype)
        np.lib.format.write_array_header_2_0(
            head := io.BytesIO(), {"descr": descr, "fortran_order": False, "shape": shape}
        )
        self._head, self._dtype, self._blocks = head.getvalue(), dtype, blocks
        self.size = len(self._head) + int(np.prod(shape)) * dtype.itemsize

    def __iter__(self) -> Iterator[Any]:
        yield self._head
        yield from (raw(block.astype(self._dtype, copy=False)) for block in self._blocks() if block.size)


class LeafWriter:
    """Collects one leaf of a part. Only when all its rows have come is it known how small a dtype will hold them."""

    def __init__(self, name: str, leaf: LeafSpec) -> None:
        self._name, self._leaf = name, leaf
        self._spool = tempfile.SpooledTemporaryFile(_SPOOLED_BYTES)  # noqa: SIM115
        self._kinds: list[str] = []  # of each block
        self._shapes: list[np.ndarray] = []
        self._dtypes: set[np.dtype] = set()
        self._low = self._high = self._count = 0

    def append(self, block: np.ndarray | Ragged) -> None:
        values = block.values if isinstance(block, Ragged) else block
        self._kinds.append(block.kind if isinstance(block, Ragged) else "dense")
        self._shapes += [block.shapes] if isinstance(block, Ragged) else []
        self._dtypes |= {values.dtype} if values.size or not self._leaf.ragged else set()
        self._count += len(values)
        if values.dtype.kind in "iu" and values.itemsize >= 4 and values.size:
            low, high = extremes(values)
            self._low, self._high = min(self._low, low), max(self._high, high)
            values = values.astype(self._smallest(values.dtype), copy=False)
        pickle.dump(values, self._spool, 5)

    def _smallest(self, dtype: np.dtype) -> np.dtype:
        holding = (
            each for each in _SMALL_TYPES if np.iinfo(each).min <= self._low and self._high <= np.iinfo(each).max
        )
        return next(holding, dtype) if dtype.kind in "iu" and dtype.itemsize >= 4 else dtype

    def _blocks(self) -> Iterator[np.ndarray]:
        self._spool.seek(0)
        return (pickle.load(self._spool) for _ in self._kinds)

    def _one_kind(self) -> str:
        """Text beside other values is JSON too. A block of None alone fits any kind."""
        kinds = {kind for kind, shapes in zip(self._kinds, self._shapes) if (shapes >= 0).any()} or {self._kinds[0]}
        if len(self._dtypes) > 1 or (len(kinds) > 1 and "bytes" in kinds):
            raise TypeError(
                f"{self._name} cannot be cached: it has rows of {[*self._dtypes, *kinds]}. Give it one type."
            )
        if len(kinds) > 1:
            other = LeafWriter(self._name, self._leaf)
            for kind, values, shapes in zip(self._kinds, self._blocks(), self._shapes):
                block = Ragged(kind, values, offsets(sizes_of(shapes))[:-1], shapes)
                other.append(block if kind == "json" else as_json(block.read(np.arange(len(block)))))
            self.close()
            vars(self).update(vars(other))
        return "json" if len(kinds) > 1 else kinds.pop()

    def finish(self) -> tuple[dict[str, Any], dict[str, NpyFile]]:
        """What the part's record says of the leaf, and its files by what they hold."""
        kind, leaf = self._one_kind(), self._leaf
        dtype = self._dtypes.pop() if self._dtypes else leaf.dtype
        stored = np.dtype(np.uint8) if dtype is None else self._smallest(dtype)
        shape = list(leaf._inner if leaf.ragged else leaf.shape)
        files = {"values": NpyFile(stored, (self._count, *(shape if kind == "dense" else ())), self._blocks)}
        if kind != "dense":
            shapes = np.concatenate(self._shapes)
            spans = np.column_stack([offsets(sizes_of(shapes))[:-1], shapes])
            files["spans"] = NpyFile(spans.dtype, spans.shape, lambda: [spans])
        if kind == "array" and not shape:
            bits, starts = np.zeros(-(-self._count // 8), np.uint8), spans[spans[:, 1] > 0, 0]
            np.bitwise_or.at(bits, starts // 8, (128 >> starts % 8).astype(np.uint8))
            files["firsts"] = NpyFile(bits.dtype, bits.shape, lambda: [bits])
        entry = {
            "kind": kind,
            "dtype": None if dtype is None else dtype_to_json(dtype),
            "stored": dtype_to_json(stored),
        }
        return entry | {"shape": shape, "values": self._count, "sizes": {n: f.size for n, f in files.items()}}, files

    def close(self) -> None:
        self._spool.close()


def name_for(entries: Any, files: Iterable[NpyFile]) -> str:
    """A part is named by its contents, so that builders who race write the same bytes to the same names."""
    hasher = hashlib.sha256(json.dumps(entries).encode())
    for file in files:
        for piece in file:
            hasher.update(piece)
    return hasher.hexdigest()[:32]


def tree_to_json(tree: Tree) -> Any:
    """A pytree of leaf numbers. A class of the user's becomes a dict of its fields, under the tag `"fields"`."""
    if tree is None or type(tree) is int:
        return tree
    if type(tree) in (tuple, list):
        return {type(tree).__name__: list(map(tree_to_json, tree))}
    if type(tree) is dict and all(type(key) in (str, int) for key in tree):
        return {"dict": [[key, tree_to_json(value)] for key, value in tree.items()]}
    children = jax.tree.flatten_with_path(tree, lambda node: node is not tree)[0]
    return {"fields": [[jax.tree_util.keystr(path, simple=True), tree_to_json(child)] for path, child in children]}


def tree_from_json(tree: Any) -> Tree:
    if not isinstance(tree, dict):
        return tree
    ((kind, children),) = tree.items()
    if kind in ("dict", "fields"):
        return {key: tree_from_json(child) for key, child in children}
    return (tuple if kind == "tuple" else list)(map(tree_from_json, children))
