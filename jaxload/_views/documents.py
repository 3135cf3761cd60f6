"""What the views of ragged rows share."""

import contextlib
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxload._arrays import NO_ROWS, Tree, counts_within, offsets
from jaxload._buffers import empty
from jaxload._source.data import Data, as_reader
from jaxload._source.reader import Reader
from jaxload._source.spec import LeafSpec, Misfit, all_like, conform, empty_row, is_text, ragged_spec
from jaxload._source.sweep import sweep

_DTYPE = operator.attrgetter("dtype")
_WIDE = 512  # values in a row, from which a slice for each is faster than one mask for all


def as_documents(documents: Tree, caller: str) -> tuple[Reader, dict[str, LeafSpec]]:
    """A reader of dicts, where one leaf alone becomes `"tokens"`; and each leaf's spec, as ragged with a dtype."""
    source = as_reader(documents)
    spec = source.spec if len(source) or not source.computes else ragged_spec(np.int32)
    if not isinstance(spec, Mapping):
        source, spec = Data.of({"tokens": source}), {"tokens": spec}
    for name, leaf in spec.items():
        if name in ("segment_ids", "positions"):
            raise ValueError(f"{caller} adds {name!r} itself. Rename or remove that leaf of the documents.")
        if not isinstance(leaf, LeafSpec) or (len(source) and (not leaf.shape or is_text(np.dtype(leaf.dtype)))):
            raise TypeError(
                f"{caller} needs one leaf or a dict of them, with an array for each document, but {name!r} is "
                f"{leaf!r:.80}. For a list of documents, pass jaxload.from_rows(documents, ragged=True). "
                "From map_batches, return a dict of lists."
            )
    return source, {name: settled(leaf) if leaf.shape else ragged_spec(np.int32) for name, leaf in spec.items()}


def settled(leaf: LeafSpec) -> LeafSpec:
    """A leaf's rows as ragged ones of one dtype, which arrays can be made of."""
    return ragged_spec(empty_row(leaf).dtype, leaf._inner if leaf.ragged else leaf.shape[1:])


def measured(source: Reader, names: Sequence[str]) -> np.ndarray:
    """The length of each document in each named leaf, with a column for each."""
    known = [source.column(name).lengths() for name in names]
    if all(lengths is not None for lengths in known):
        return np.column_stack(known)  # type: ignore[arg-type]

    def measure(rows: np.ndarray, batch: Tree) -> np.ndarray:
        return np.column_stack([np.fromiter(map(len, batch[name]), np.int64, len(rows)) for name in names])

    return np.concatenate([NO_ROWS.reshape(0, len(names)), *sweep("Measuring", source, measure)])


def flat_values(rows: Sequence[Any], count: int, leaf: LeafSpec, name: str) -> np.ndarray:
    """Ragged rows whose lengths add up to `count`, end to end, in the dtype of a `settled` leaf."""
    with contextlib.suppress(AttributeError, BufferError, TypeError, ValueError):
        if list(map(_DTYPE, rows)).count(leaf.dtype) == len(rows):
            if leaf._inner:
                return np.concatenate([empty_row(leaf), *rows])
            return np.frombuffer(bytearray().join(rows), leaf.dtype).reshape(count)  # in half the time
    try:
        return np.concatenate([empty_row(leaf), *(conform(row, leaf) for row in rows)])
    except Misfit as error:
        how = str(error)
    except ValueError:
        how = f"differs from the first row's {leaf._inner} beyond its first axis"
    raise ValueError(f"A row of {name} {how}. Give the leaf one type.")


def padded(rows: list[Any], lengths: np.ndarray, width: int, leaf: LeafSpec, name: str, filling: Any = 0) -> np.ndarray:
    """Ragged rows of `lengths` and of a `settled` leaf, each filled up to `width`."""
    if width > _WIDE and not leaf._inner and set(map(type, rows)) == {np.ndarray} and all_like(rows, leaf):
        return _row_by_row(rows, lengths, _filled((len(rows), width), leaf.dtype, filling))
    return laid_out(flat_values(rows, lengths.sum(), leaf, name), lengths, width, filling)


def laid_out(values: np.ndarray, lengths: np.ndarray, width: int, filling: Any = 0) -> np.ndarray:
    """Rows of `width`, which begin with `lengths[i]` of `values` each and end in `filling`."""
    result = _filled((len(lengths), width, *values.shape[1:]), values.dtype, filling)
    if result[:1].size > _WIDE:
        spans = itertools.pairwise(offsets(lengths).tolist())
        return _row_by_row((values[start:stop] for start, stop in spans), lengths, result)
    result[np.arange(width, dtype=np.int16) < lengths.astype(np.int16)[:, None]] = values
    return result


def _filled(shape: tuple[int, ...], dtype: np.dtype, filling: Any) -> np.ndarray:
    result = empty(shape, dtype)
    result.fill(filling)
    return result


def _row_by_row(rows: Iterable[np.ndarray], lengths: np.ndarray, result: np.ndarray) -> np.ndarray:
    for index, (row, length) in enumerate(zip(rows, lengths.tolist())):
        result[index, :length] = row
    return result


def numbering(row_of: np.ndarray, sizes: np.ndarray, rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Segment ids and positions, for consecutive pieces of `sizes` in the rows `row_of`. Padding has zeros."""
    counts, spare = np.bincount(row_of, minlength=rows), width - np.bincount(row_of, sizes, rows).astype(np.int64)
    ends = np.cumsum(counts)
    sizes = np.insert(sizes, ends, spare)  # the padding is one more piece
    segments = np.insert(counts_within(counts, np.int32) + 1, ends, 0)
    starts = np.where(segments > 0, offsets(sizes)[:-1] % width, width).astype(np.int32)
    positions = empty((rows, width), np.dtype(np.int32))
    np.subtract(np.arange(width, dtype=np.int32), np.repeat(starts, sizes).reshape(rows, width), positions)
    if spare.any():
        np.maximum(positions, 0, out=positions)
    return np.repeat(segments, sizes).reshape(rows, width), positions


def checked_filling(value: Any, leaf: LeafSpec, name: str) -> Any:
    with np.errstate(all="ignore"):
        held = np.array(value).astype(leaf.dtype)
    if held.shape or not (held == value or leaf.dtype.kind in "fV"):
        raise ValueError(f"{name} holds {leaf.dtype}, which cannot be padded with {value!r}. Give it a wider dtype.")
    return held


def pad_ragged(batch: Tree, spec: Tree, width: int) -> Tree:
    """Pad each ragged leaf's rows with zeros along their first axis, for a bucket."""

    def dense(path: Any, leaf: LeafSpec, column: np.ndarray) -> np.ndarray:
        if not leaf.ragged:
            return column
        rows = column.tolist()
        if (lengths := np.fromiter(map(len, rows), np.int32, len(rows))).max(initial=0) > width:
            raise ValueError(
                f"data{jax.tree_util.keystr(path)} has a row of length {lengths.max()} in the bucket up to {width}. "
                "Give Buckets, for each row, the length of its longest ragged leaf after any host_transform."
            )
        return padded(rows, lengths, width, leaf if leaf.dtype is not None else settled(leaf), "a ragged leaf")

    return jax.tree.map_with_path(dense, spec, batch)
