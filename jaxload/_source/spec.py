"""What a row looks like, and holding values to that without changing any."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxload._arrays import Tree, as_numpy
from jaxload._faults import is_bad_row

_DTYPE_AND_RANK = operator.attrgetter("dtype", "ndim")
_WHOLE = int, np.integer, np.bool_
PROBES = 16  # the rows that may be tried, when row 0 cannot be read or holds an empty list


@dataclasses.dataclass(frozen=True, repr=False)
class LeafSpec:
    """One leaf of a row. A batch has one more axis in front.

    Attributes:
        shape: The leaf's shape. Where it is ragged, each size is None.
        dtype: Its dtype: `object` for text and other Python values. None if the rows seen were all empty lists.
        ragged: Whether sizes differ between rows, so that a batch is an array of objects with an array for each.

    Examples:
        >>> jaxload.from_rows([{"name": "a", "tokens": [1, 2]}], ragged=True).spec
        {'name': object[], 'tokens': int64[?]}
    """

    shape: tuple[Any, ...]
    dtype: Any
    ragged: bool = False
    _inner: tuple[int, ...] = dataclasses.field(default=(), compare=False)  # a ragged row's usual further sizes

    def __repr__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{'' if self.dtype is None else self.dtype}[{sizes}]"


OBJECTS = LeafSpec((), np.dtype(object))


def ragged_spec(dtype: Any, inner: tuple[int, ...] = ()) -> LeafSpec:
    return LeafSpec((None,) * (1 + len(inner)), None if dtype is None else np.dtype(dtype), True, inner)


def empty_row(leaf: LeafSpec) -> np.ndarray:
    """A ragged row of no length."""
    return np.zeros((0, *leaf._inner), np.int64 if leaf.dtype is None else leaf.dtype)


def column_spec(column: np.ndarray) -> LeafSpec:
    """Of an array of rows. Objects are ragged rows if the first is an array or a list of numbers."""
    if column.dtype == object and column.ndim == 1 and len(column) and isinstance(column[0], np.ndarray | list):
        return learn(len(column), lambda row: value_spec(column[row], ragged=True))
    return LeafSpec(column.shape[1:], column.dtype)


def value_spec(value: Any, ragged: bool) -> LeafSpec:
    """Of one leaf of one row that users' code has returned."""
    array = as_array(value)
    if array is None or (is_text(array.dtype) and (ragged or not array.ndim)):
        return OBJECTS
    if ragged and array.ndim:
        untyped = array.shape == (0,) and array.dtype == np.float64  # as `[]` and `np.array([])` are
        return ragged_spec(None if untyped else array.dtype, array.shape[1:])
    return LeafSpec(array.shape, np.dtype(object) if is_text(array.dtype) else native(array.dtype))


def learn(length: int, describe: Callable[[int], Tree]) -> Tree:
    """The spec that `describe(0)` gives. The next rows stand in for one that is damaged or leaves a dtype open."""
    found, first_error = None, None
    for row in range(min(length, PROBES)):
        try:
            spec = describe(row)
        except Exception as error:
            if not is_bad_row(error):
                raise
            first_error = first_error or error
            continue
        if found is not None and jax.tree.structure(found) == jax.tree.structure(spec):
            spec = jax.tree.map(
                lambda old, new: new if old.dtype is None and (new.ragged or new == OBJECTS) else old, found, spec
            )
        elif found is not None:
            continue
        found = spec
        if all(leaf.dtype is not None for leaf in jax.tree.leaves(found)):
            break
    if found is None:
        raise first_error or ValueError("The data has no rows, so there is no telling what they look like.")
    return found


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_text(dtype: np.dtype) -> bool:
    return dtype.kind in "OUST"


def as_array(value: Any) -> np.ndarray | None:
    """`value` as an array, or None if it is a Python value that no array holds exactly."""
    if type(value) is np.ndarray:
        return value
    if value is None or isinstance(value, str | bytes | dict):
        return None
    if hasattr(value, "filled") and isinstance(value, np.ma.MaskedArray):
        if np.ma.is_masked(value) and value.dtype.kind not in "fc":
            raise ValueError(f"An array of {value.dtype} has masked cells, and only floats can show a gap. Fill them.")
        return np.asarray(value.filled(np.nan) if np.ma.is_masked(value) else value)
    if not isinstance(value, list | tuple):
        array = as_numpy(value)
        return None if array.dtype == object and not array.ndim else array
    try:
        array = np.array(value)
    except ValueError:  # its lists are uneven
        return None
    # NumPy makes floats of integers that stand beside one, or that share no integer type.
    if array.dtype.kind == "f" and set(map(type, value)) != {float}:
        items = np.array(value, object).ravel().tolist()
        others = [] if set(map(type, items)) == {float} else [x for x in items if isinstance(x, _WHOLE)]
        if any(isinstance(item, bool | np.bool_) or float(np.float32(item)) != int(item) for item in others):
            return None
    return None if is_text(array.dtype) else array


def family(dtype: np.dtype) -> str:
    """The kind of a dtype, with all integers as "i", all floats as "f" and all text as "O"."""
    if is_text(dtype):
        return "O"
    return (
        "i" if dtype.kind == "u" else "f" if dtype.kind == "V" and jnp.issubdtype(dtype, jnp.floating) else dtype.kind
    )


def exactly(array: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """`array` as `dtype`, or None if that would change a value, on the host or as a 32-bit float on a device."""
    if array.dtype == dtype:
        return array
    change = family(array.dtype) + family(dtype)
    if change not in ("ii", "ff", "cc", "if", "OO", "MM", "mm"):
        return None
    with np.errstate(all="ignore"):
        try:
            result = array.astype(dtype)
        except OverflowError:  # of dates, which older NumPy wraps
            return None
        if change == "OO" or (change in ("ii", "ff", "cc") and np.can_cast(array.dtype, dtype)):
            return result
        back = (result.astype(np.float32) if change == "if" else result).astype(array.dtype)
        same = ((back == array) | (array != array)) & ((result < 0) == (array < 0) if change == "ii" else True)
    return result if same.all() else None


def all_like(rows: Any, leaf: LeafSpec) -> bool:
    """Whether some arrays all have the dtype and rank of a ragged leaf."""
    return list(map(_DTYPE_AND_RANK, rows)).count((leaf.dtype, len(leaf.shape))) == len(rows)


def conform(value: Any, leaf: LeafSpec) -> Any:
    """One leaf of one row as `leaf` describes it. The result may share its memory."""
    if leaf == OBJECTS:
        return value
    array = value if type(value) is np.ndarray else as_array(value)
    if array is not None:
        if leaf.ragged and array.shape == (0,):  # an empty list has no dtype or rank of its own
            return empty_row(leaf)
        fits = array.ndim == len(leaf.shape) if leaf.ragged else array.shape == leaf.shape
        if fits and (array := array if leaf.dtype is None else exactly(array, leaf.dtype)) is not None:
            return array
    raise Misfit(f"is {_described(value)}, but the first row, which fixes the leaf's type, has {leaf}")


class Misfit(ValueError):
    """A value is not what the spec says. The message lacks its subject and a remedy."""


def _described(value: Any) -> str:
    array = as_array(value)
    if array is None or not array.ndim:
        return f"{value!r:.60}"
    return f"{array.dtype}{list(array.shape)}"
