"""The public interface of everything that rows are read from."""

import abc
import functools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree, row_ids
from jaxload._source.batches import batch_spec, rows_at_once, unstack
from jaxload._source.spec import learn


class Source(abc.ABC):
    """Rows that can be read by id. A subclass writes `__len__` and `take`, and can then be a leaf of any data.

    `source[ids]` reads an integer, a slice or an array of ids. `source["name"]` is a view of one column.
    A loop over a source gives its rows in stored order.

    Attributes:
        thread_safe: Set it to True if `take` may run on several threads at once. One call may then serve several
            batches.

    Examples:
        >>> class Squares(jaxload.Source):
        ...     thread_safe = True
        ...     def __len__(self):
        ...         return 100
        ...     def take(self, rows):
        ...         return {"x": rows, "square": rows**2}
        >>> Squares()
        <Squares of 100 rows: {'square': int64[], 'x': int64[]}>
        >>> Squares()["square"][[3, 1]]
        array([9, 1])
    """

    thread_safe: bool = False

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of rows."""

    @abc.abstractmethod
    def take(self, rows: np.ndarray) -> Tree:
        """A pytree of arrays with a row for each of `rows`: valid int64 ids, in any order, which may repeat."""

    @functools.cached_property
    def spec(self) -> Tree:
        """A `LeafSpec` for each leaf of a row, from the format or else from row 0."""
        return learn(len(self), lambda row: batch_spec(self.take(np.array([row])), 1, type(self).__name__))

    def origin(self, row: int) -> str:
        """Where a row lies, such as `a.jsonl, line 7`."""
        return f"row {row}"

    def __getitem__(self, rows: int | np.integer | slice | Sequence[Any] | np.ndarray | jax.Array | str) -> Any:
        if isinstance(rows, str):
            return Picked(self, rows)
        if isinstance(rows, tuple | bool):
            raise TypeError(f"A source takes row ids or a column's name, not {rows!r:.80}. Index what source[:] gives.")
        if isinstance(rows, list) and rows and isinstance(rows[0], str):
            raise TypeError(f"A source takes one name, not {rows!r:.80}. Write {{x: source[x] for x in names}}.")
        if isinstance(rows, slice | int | np.integer):
            rows = range(len(self))[rows]
        ids = row_ids("Rows", rows, len(self))
        batch = self.take(ids.ravel())
        return batch if ids.ndim == 1 else _all_shaped(batch, ids.shape)

    def __getitems__(self, rows: Sequence[int]) -> list[Tree]:
        """The rows one by one, from one read. PyTorch's `DataLoader` looks for this."""
        return unstack(_all_shaped(self[list(rows)], (len(rows),)))

    def __contains__(self, item: Any) -> bool:
        return item in (self.spec if hasattr(self.spec, "keys") else iter(self))

    def __eq__(self, other: object) -> bool:
        """A plain False would pass for a mask."""
        if isinstance(other, str | bytes | numbers.Number | np.generic | np.ndarray | jax.Array):
            raise TypeError(f"A source cannot be compared with {other!r:.80}. Compare source[:], or use jaxload.where.")
        return NotImplemented

    __hash__ = object.__hash__

    def __iter__(self) -> Iterator[Any]:
        start, step = 0, 1
        while len(rows := np.arange(start, min(start + step, len(self)))):
            try:
                batch = _all_shaped(self.take(rows.copy()), rows.shape)
            except Exception:  # the rows before a bad one are still due
                if step == 1:
                    raise
                step = 1
                continue
            yield from unstack(batch)
            most = rows_at_once(jax.tree.map(np.asarray, batch), getattr(self, "computes", True))
            start, step = start + len(rows), min(2 * step, most)

    def __repr__(self) -> str:
        try:
            rows = f": {self.spec}"
        except Exception:  # a repr is often wanted just when reading fails
            rows = ""
        return f"<{type(self).__name__.strip('_')} of {len(self):,} rows{rows:.1000}>"


def _all_shaped(batch: Tree, shape: tuple[int, ...]) -> Tree:
    return jax.tree.map(lambda leaf: _shaped(leaf, shape), batch, is_leaf=lambda node: isinstance(node, list))


def _shaped(leaf: Any, shape: tuple[int, ...]) -> Any:
    if not shape:
        return leaf[0]
    leaf = np.fromiter(leaf, object) if isinstance(leaf, list) else leaf
    return leaf.reshape(shape + leaf.shape[1:])


def check_column(name: str, columns: Any) -> None:
    if not hasattr(columns, "keys") or name not in columns:
        known = f"Choose among {list(columns)}." if hasattr(columns, "keys") else "Its rows are not dicts."
        raise KeyError(f"The source has no column {name!r}. {known}")


def pick(name: str, batch: Tree) -> Tree:
    check_column(name, batch)
    return batch[name]


class Picked(Source):
    """One column of a user's source, or for a tuple of names, a tuple of columns."""

    def __init__(self, whole: Source, name: str | tuple[str, ...]) -> None:
        self.whole, self.name, self.thread_safe = whole, name, whole.thread_safe

    def __len__(self) -> int:
        return len(self.whole)

    def take(self, rows: np.ndarray) -> Tree:
        batch = self.whole.take(rows)
        return jax.tree.map(lambda name: pick(name, batch), self.name)

    def origin(self, row: int) -> str:
        return self.whole.origin(row)
