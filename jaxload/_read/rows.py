"""Rows that come one at a time, stacked into batches."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree
from jaxload._buffers import empty
from jaxload._read.foreign import as_ragged, is_values
from jaxload._read.source import Source, leaf_name, objects, own

_TEXT = str, bytes, type(None)
_SCALARS = str, bytes, int, float


class Stacker:
    """Stacks rows into a batch, and holds every batch to the leaves of the first."""

    def __init__(self, remedy: str, ragged: bool = False) -> None:
        self.remedy, self.ragged = remedy, ragged
        self._structure: Any = None
        self._whole: Any = jax.tree.structure(())  # of the latest batch's rows
        self._firsts: dict[int, Any] = {}  # for each leaf, an empty column like the first

    def __call__(self, rows: Sequence[Any], name: Callable[[int], str]) -> Tree:
        """`name` describes the row at an index of `rows`, for errors."""
        if not len(rows):
            raise ValueError("This source learns its leaves from its rows, so it must be asked for at least one.")
        if self._structure is None:
            self._structure = jax.tree.structure(rows[0], is_leaf=lambda node: node is None or is_values(node))
        structure = self._structure
        if rows[0] is None or not (count := structure.num_leaves):
            raise ValueError(f"{name(0)} is {rows[0]!r}, which holds no values. Return the row's arrays.")
        if structure.num_nodes == 1:
            return self._column(0, rows, name)
        if (whole := self._whole).num_leaves != count * len(rows):
            whole = self._whole = jax.tree_util.treedef_tuple([structure] * len(rows))
        try:
            flat = whole.flatten_up_to(tuple(rows))
        except ValueError:
            for index, row in enumerate(rows):
                try:
                    structure.flatten_up_to(row)
                except ValueError as error:
                    raise ValueError(f"{name(index)} differs in structure from other rows: {error}") from None
            raise
        return structure.unflatten([self._column(number, flat[number::count], name) for number in range(count)])

    def _column(self, number: int, values: Sequence[Any], name: Callable[[int], str]) -> np.ndarray:
        if isinstance(values[0], _TEXT) and all(issubclass(kind, _TEXT) for kind in set(map(type, values))):
            column: np.ndarray | None = objects(values)
        elif self.ragged and np.ndim(values[0]):
            return own(objects(as_ragged(values)))
        else:
            column = _stack(values)
        if column is not None and (column.dtype.kind not in "OUS" or _alike(values)) and not _rounded(column, values):
            first: Any = self._firsts.setdefault(number, column[:0].copy())
            widens = first.dtype.kind + column.dtype.kind in ("fi", "UU", "SS")  # a JSON float may be written as 1
            if first.shape[1:] == column.shape[1:] and (first.dtype == column.dtype or widens):
                return column.astype(np.result_type(first, column), copy=False)
        usual = (
            _kind(np.zeros(first.shape[1:], first.dtype)) if (first := self._firsts.get(number)) is not None else None
        )
        usual = usual or _kind(values[0])
        odd = next((index for index, value in enumerate(values) if _kind(value) != usual), 0)
        raise ValueError(
            f"{name(odd)}{leaf_name(self._structure, number, '')} is {_kind(values[odd])}, but others are {usual}. "
            f"Give each leaf one type. {self.remedy}"
        )


def _alike(values: Sequence[Any]) -> bool:
    """NumPy would make one array of objects or strings from any mixture."""
    return all(np.asarray(value).dtype.kind in "OUS" for value in values if type(value) is not str)


def _rounded(column: np.ndarray, values: Sequence[Any]) -> bool:
    """NumPy turns integers that share no integer type into floats."""
    if column.dtype != np.float64 or isinstance(values[0], np.ndarray) or not (np.abs(column) >= 2**53).any():
        return False
    return any(type(value) is int and float(value) != value for value in jax.tree.leaves(values))


def _kind(value: Any) -> str:
    try:
        array = np.asarray(value)
    except ValueError:
        return "a nested list of uneven lengths"
    return "None" if value is None else f"{array.dtype if array.dtype.kind not in 'US' else 'text'}{list(array.shape)}"


def _stack(values: Sequence[Any]) -> np.ndarray | None:
    """None if the shapes differ."""
    try:
        if type(values[0]) is np.ndarray and values[0].nbytes > 2**12:
            dtype = np.result_type(*{np.asarray(value).dtype for value in values})
            return np.stack(values, out=empty((len(values), *values[0].shape), dtype))
        torch = sys.modules.get("torch")
        if torch and type(values[0]) is torch.Tensor and len({getattr(value, "dtype", None) for value in values}) == 1:
            with contextlib.suppress(RuntimeError):  # then the slow way shows why
                return np.asarray(torch.stack(values))
        if not isinstance(values[0], (int, float, np.ndarray, np.generic)):
            values = [np.asarray(value) for value in values]
        return np.array(values)
    except ValueError:
        return None


class Rows(Source):
    bulk = False

    def __init__(self, length: int, read: Callable[[list[int]], list[Any]], name: Callable[[int], str], stack: Stacker):
        self.length, self.read, self.name, self.stack = length, read, name, stack

    def __len__(self) -> int:
        return self.length

    def take(self, rows: np.ndarray) -> Tree:
        ids = rows.tolist()
        return self.stack(self.read(ids), lambda index: self.name(ids[index]))


def snapshot(row: Any) -> Any:
    """A row that shares no array or container with the one given."""
    if isinstance(row, _SCALARS):
        return row
    if type(row) is np.ndarray:
        return row.copy()
    if type(row) is dict:  # the commonest containers, in a quarter of a pytree's time
        return {name: snapshot(value) for name, value in row.items()}
    if type(row) is tuple:
        return tuple(map(snapshot, row))
    leaves, structure = jax.tree.flatten(row, is_values)
    return structure.unflatten([x.copy() if isinstance(x, (np.ndarray, list)) else x for x in leaves])


def read_each(read: Callable[[Any], Any], items: Iterable[Any], name: Callable[[int], str]) -> list[Any]:
    """`[read(item) for item in items]`, safe if `read` reuses its result, and with a note on which item raised."""
    results: list[Any] = []
    try:
        firsts, items = [], iter(items)
        for item in itertools.islice(items, 2):
            firsts.append(read(item))
            results.append(snapshot(firsts[-1]))
        reuses = len(firsts) == 2 and _overlap(*firsts)
        for item in items:
            results.append(snapshot(read(item)) if reuses else read(item))
    except Exception as error:
        error.add_note(f"Raised by {name(len(results))}.")
        raise
    return results


def _overlap(one: Any, other: Any) -> bool:
    pairs = zip(jax.tree.leaves(one, is_values), jax.tree.leaves(other, is_values))
    return one is other or any(
        np.may_share_memory(a, b) if isinstance(a, np.ndarray) else a is b and isinstance(a, list) for a, b in pairs
    )


def from_rows(dataset: Any, *, ragged: bool = False) -> Source:
    """Read anything with `len` and `[i]`: a PyTorch `Dataset`, a Grain or ArrayRecord source, a list.

    With `ragged=True`, every leaf that is not a scalar comes as an array of objects, one array for each row.

    Examples:
        >>> jaxload.from_rows([{"x": 1}, {"x": 2}, {"x": 3}])[[2, 0]]
        {'x': array([3, 1])}
    """
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or isinstance(dataset, str | dict):
        raise TypeError(f"from_rows needs len and [i], not a {type(dataset).__name__}. For streams, see stream_iter.")
    if hasattr(dataset, "iloc") and dataset.ndim > 1:
        raise TypeError("A DataFrame's rows lose their columns' types. Pass jaxload.from_arrow(frame).")
    length, dataset = len(dataset), getattr(dataset, "iloc", dataset)

    def read(ids: list[int]) -> list[Any]:
        if type(dataset) is list:  # which cannot reuse a result
            return [dataset[row] for row in ids]
        if batched := getattr(dataset, "__getitems__", None):
            return batched(ids)
        return read_each(dataset.__getitem__, ids, lambda index: f"row {ids[index]}")

    return Rows(length, read, "Row {}".format, Stacker("For lengths that differ, pass ragged=True.", ragged))


def unstack(batch: Tree) -> list[Tree]:
    leaves, structure = jax.tree.flatten(batch)
    return list(map(structure.unflatten, zip(*leaves)))


def pad_ragged(batch: Tree, width: int) -> Tree:
    """Pad each ragged leaf's rows with zeros along their first axis."""
    leaves, structure = jax.tree.flatten(batch)
    for index, leaf in enumerate(leaves):
        if leaf.dtype.kind != "O" or not leaf.size or not isinstance(leaf[0], (np.ndarray, list)):
            continue
        rows = leaf.tolist() if isinstance(leaf[0], np.ndarray) else as_ragged(leaf)
        if rows[0].dtype.kind in "OUS":
            continue
        values, lengths = np.concatenate(rows), np.fromiter(map(len, rows), np.int32, len(rows))
        filled = np.arange(width, dtype=np.int32) < lengths[:, None]
        if np.count_nonzero(filled) < len(values):
            raise ValueError(
                f"{leaf_name(structure, index)} has a row of length {lengths.max()} in the bucket up to {width}. "
                "Give Buckets, for each row, the length of its longest ragged leaf."
            )
        leaves[index] = np.zeros((len(rows), width, *values.shape[1:]), values.dtype)
        leaves[index][filled] = values
    return structure.unflatten(leaves)
