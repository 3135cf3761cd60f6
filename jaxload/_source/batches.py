"""Putting what users' code returns, row by row or batch by batch, into fresh arrays that fit a spec."""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree, from_torch, leaf_name, objects
from jaxload._buffers import empty
from jaxload._source.spec import OBJECTS, LeafSpec, Misfit, all_like, as_array, conform, is_text, value_spec

CALL_ROWS = 1024  # the most that users' code is given at once
_BLOCK_BYTES = 4 * 2**20
_SCALARS = str, bytes, int, float, np.generic, type(None)
_PLAIN = {str, bytes, int, float, bool, type(None)}
_HAS_OBJECTS = operator.attrgetter("dtype.hasobject")
_SHAPE_AND_DTYPE = operator.attrgetter("shape", "dtype")
_PYTHON_TYPES = {np.dtype(bool): bool, np.dtype(np.int64): int, np.dtype(np.float64): float}


def holds_values(node: Any) -> bool:
    """Whether a node of one row is a leaf. A list is one, unless it holds arrays, as `[image, label]` does."""
    if isinstance(node, list) and node and not isinstance(node[0], (*_SCALARS, list)):
        return all(isinstance(leaf, _SCALARS) for leaf in jax.tree.leaves(node[0]))
    return node is None or isinstance(node, list)


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


def _plain(value: Any) -> Any:
    """Some mappings, such as a tokenizer's result, are not pytrees."""
    return (
        dict(value)
        if hasattr(value, "keys") and jax.tree_util.all_leaves([value]) and not hasattr(value, "shape")
        else value
    )


def row_spec(row: Any, ragged: bool, name: str) -> Tree:
    spec = jax.tree.map(lambda value: value_spec(value, ragged), _plain(row), is_leaf=holds_values)
    if row is None or not jax.tree.leaves(spec):
        raise ValueError(f"{name} is {row!r}, which holds no values. Return the row's arrays.")
    return spec


def batch_spec(batch: Tree, count: int, maker: str) -> Tree:
    """A list in a batch holds a value for each row, and its rows are ragged."""
    leaves, structure = _batch_leaves(batch, count, maker)
    return structure.unflatten([value_spec(leaf[0], _is_list(leaf) or leaf.shape[1:] == ()) for leaf in leaves])


def _batch_leaves(batch: Tree, count: int, maker: str) -> tuple[list[Any], Any]:
    leaves, structure = jax.tree.flatten(_plain(batch), _is_list)
    leaves = [leaf if isinstance(leaf, list) else as_array(leaf) for leaf in leaves]
    shapes = [(len(leaf),) if isinstance(leaf, list) else np.shape(leaf) for leaf in leaves]
    if {shape[:1] for shape in shapes} != {(count,)}:
        raise ValueError(
            f"{maker} was asked for {count} rows and must return arrays or lists of that length, but their shapes are "
            f"{shapes!s:.200}. Put several leaves in a tuple or a dict. For a dataset that reads one row at a time, "
            "use jaxload.from_rows; for a table, jaxload.from_arrow."
        )
    return leaves, structure


def snapshot(value: Any) -> Any:
    """A copy that shares no array, list or dict with `value`, so that users' code may change either."""
    if (kind := type(value)) is np.ndarray:
        return copy_ragged(value.copy()) if value.dtype.hasobject else value.copy()
    if kind is dict:  # the commonest containers, in a quarter of a pytree's time
        value = value.copy()
        for name, item in value.items():
            if type(item) not in _PLAIN:
                value[name] = snapshot(item)
        return value
    if kind is list:
        return value.copy() if _PLAIN.issuperset(map(type, value)) else list(map(snapshot, value))
    if kind is tuple:
        return tuple(map(snapshot, value))
    if isinstance(value, _SCALARS):
        return value
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, value)


def copy_ragged(batch: Tree, objects_too: bool = True) -> Tree:
    """Replace the ragged rows and objects of a fresh `batch` by copies, so that it shares none with a source."""
    for leaf in jax.tree.leaves(batch):
        kinds = set(map(type, leaf.flat)) if type(leaf) is np.ndarray and leaf.dtype.kind == "O" else _PLAIN
        if np.ndarray in kinds or (objects_too and not kinds <= _PLAIN):
            numbers = kinds == {np.ndarray} and not any(map(_HAS_OBJECTS, leaf.flat))
            copies = map(np.ndarray.copy if numbers else snapshot, leaf.flat)
            leaf[...] = np.fromiter(copies, object, leaf.size).reshape(leaf.shape)
    return batch


class Columns:
    """A batch of `count` rows in the making. Everything put in is copied, and held to `spec`.

    `name(index)` describes a row for errors, and `remedy` ends them.
    """

    def __init__(self, spec: Tree, count: int, name: Callable[[int], str], remedy: str) -> None:
        self._leaves, self._structure = jax.tree.flatten(spec)
        self._spec, self._name, self._remedy = spec, name, remedy
        self._columns = [
            np.empty(count, object) if leaf.ragged else empty((count, *leaf.shape), leaf.dtype) for leaf in self._leaves
        ]
        # For each leaf, the shape and dtype of an array, and the types of a scalar, that go in without a further look.
        self._quick = [
            (column, None if leaf.ragged or leaf == OBJECTS else (leaf.shape, leaf.dtype), _scalar_types(leaf))
            for column, leaf in zip(self._columns, self._leaves)
        ]
        self._torch: Any = sys.modules.get("torch")
        self._tensor = getattr(self._torch, "Tensor", None)
        self._single = self._structure.num_nodes == 1

    @property
    def batch(self) -> Tree:
        return self._structure.unflatten(self._columns)

    def put_row(self, index: int, row: Any) -> None:
        for number, value in enumerate((row,) if self._single else self._flat(row, index)):
            column, form, scalars = self._quick[number]
            if (kind := type(value)) is self._tensor and form:  # `np.asarray` takes 4 to 20 times as long
                kind = type(value := value.item() if int in scalars and not value.ndim else from_torch(value))
            if kind is np.ndarray:
                fits = (value.shape, value.dtype) == form
            else:
                fits = kind in scalars and (kind is not int or -(2**63) <= value < 2**63)
            if fits:
                column[index] = value
            else:
                self._put(number, index, value)

    def put_rows(self, start: int, rows: Sequence[Any]) -> None:
        """Many rows that will not change meanwhile, in far less time than one by one."""
        try:
            columns: Iterable[Sequence[Any]] = _by_leaf(self._spec, rows)
        except LookupError:  # another kind of container, or a row to blame
            columns = zip(*[self._flat(row, at) for at, row in enumerate(rows, start)])
        for number, values in enumerate(columns):
            self._put_values(number, start, values)

    def put_batch(self, start: int, count: int, batch: Tree, maker: str, places: np.ndarray | None = None) -> None:
        """What users' code returned for `count` ids. With `places`, its rows go in in that order."""
        try:
            leaves = [batch] if self._single else self._structure.flatten_up_to(batch)
        except ValueError:
            leaves = []
        for leaf, (_, form, _) in zip(leaves, self._quick):
            if type(leaf) is not np.ndarray or (leaf.shape[1:], leaf.dtype) != form or leaf.shape[:1] != (count,):
                leaves = []
        if not leaves:
            leaves, structure = _batch_leaves(batch, count, maker)
            if structure != self._structure:
                raise ValueError(f"{maker} returned {structure}, but {self._structure} for the first row. Keep to one.")
        for number, (leaf, (column, form, _)) in enumerate(zip(leaves, self._quick)):
            if type(leaf) is list or (leaf.shape[1:], leaf.dtype) != form:
                self._put_values(number, start, leaf if places is None else [leaf[place] for place in places.tolist()])
            elif places is None:
                column[start : start + count] = leaf
            elif leaf.flags.c_contiguous:
                leaf.take(places, 0, column[start : start + len(places)], "clip")
            else:
                column[start : start + len(places)] = leaf[places]

    def _flat(self, row: Any, index: int) -> list[Any]:
        try:
            return self._structure.flatten_up_to(row)
        except ValueError as error:
            if (plain := _plain(row)) is not row:
                return self._flat(plain, index)
            raise ValueError(f"At {self._name(index)}, the structure is not the first row's: {error}") from None

    def _put_values(self, number: int, start: int, values: Any) -> None:
        column, form, scalars = self._quick[number]
        kinds, place = set(map(type, values)), column[start : start + len(values)]
        alike = kinds == {self._tensor} and form and len(set(map(_SHAPE_AND_DTYPE, values))) == 1
        if alike and _SHAPE_AND_DTYPE(from_torch(values[0])) == form:
            odd = place.dtype.isbuiltin == 2  # PyTorch takes NumPy's bfloat16 only as integers
            out = self._torch.from_numpy(place.view(f"i{place.itemsize}") if odd else place).view(values[0].dtype)
            with self._torch.no_grad():
                self._torch.stack(list(values), out=out)
            return
        with contextlib.suppress(OverflowError, TypeError, ValueError):  # then each value gets a look of its own
            if kinds <= scalars:
                place[...] = values if form else objects(values)
                return
            if kinds == {np.ndarray} and form and set(map(len, values)) == set(form[0][:1]):
                np.concatenate(values, out=place.reshape(-1, *place.shape[2:]), casting="no")
                return
        leaf = self._leaves[number]
        if kinds == {np.ndarray} and leaf.ragged and leaf.dtype is not None and all_like(values, leaf):
            place[...] = objects(list(map(np.ndarray.copy, values)))
            return
        for index, value in enumerate(values, start):
            self._put(number, index, value)

    def _put(self, number: int, index: int, value: Any) -> None:
        column, leaf = self._columns[number], self._leaves[number]
        try:
            fitted = conform(value, leaf)
        except Misfit as misfit:
            part = leaf_name(self._structure, number, "the row")
            raise ValueError(
                f"At {self._name(index)}, {part} {misfit}. Give each leaf one type. {self._remedy}"
            ) from None
        if leaf.ragged:
            column[index] = fitted if type(value) is list else fitted.copy()
        elif column.ndim == 1 and is_text(column.dtype):
            column[index] = fitted.item() if isinstance(fitted, np.str_ | np.bytes_) else snapshot(fitted)
        else:
            column[index] = fitted


def _by_leaf(spec: Tree, rows: Sequence[Any]) -> list[Sequence[Any]]:
    """Each leaf's values, from rows of plain containers. It takes a third of the time of flattening each row."""
    if (kind := type(spec)) is LeafSpec:
        return [rows]
    if kind not in (dict, tuple, list) or set(map(type, rows)) != {kind} or set(map(len, rows)) != {len(spec)}:
        raise LookupError
    keys = sorted(spec) if kind is dict else range(len(spec))
    return [values for key in keys for values in _by_leaf(spec[key], list(map(operator.itemgetter(key), rows)))]


def _scalar_types(leaf: LeafSpec) -> set[type]:
    if leaf == OBJECTS:
        return {str, bytes, type(None)}
    if leaf.shape or leaf.dtype.kind not in "biuf":
        return set()
    return {leaf.dtype.type, _PYTHON_TYPES.get(leaf.dtype, leaf.dtype.type)}


def unstack(batch: Tree) -> list[Tree]:
    leaves, structure = jax.tree.flatten(batch)
    return list(map(structure.unflatten, zip(*leaves)))


def size_in_bytes(leaf: np.ndarray) -> int:
    """With an estimate, from a few rows, of what an array of objects refers to."""
    if leaf.dtype.kind != "O" or not leaf.size:
        return leaf.nbytes
    sample = leaf.ravel()[:: max(1, leaf.size // 8)].tolist()
    sizes = [len(row) for row in sample if isinstance(row, (str, bytes, list))]
    sizes += [row.nbytes for row in sample if isinstance(row, np.ndarray)]
    return leaf.nbytes + sum(sizes) * leaf.size // len(sample)


def rows_at_once(sample: Tree, computed: bool) -> int:
    """How many rows are worth a read, going by a few of them."""
    leaves = jax.tree.leaves(sample)
    row_bytes = sum(map(size_in_bytes, leaves)) // max(1, len(leaves[0]))
    return min(max(1, _BLOCK_BYTES // max(1, row_bytes)), CALL_ROWS if computed else 2**16)
