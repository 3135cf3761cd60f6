"""Views through a function of the user's."""

from collections.abc import Callable, Iterable
from typing import Any, overload

import jax
import numpy as np

from jaxload._arrays import Tree
from jaxload._hints import Hints
from jaxload._source.batches import batch_spec
from jaxload._source.computed import Code, Computed, MapRows, slices
from jaxload._source.reader import Reader
from jaxload._source.source import Source
from jaxload._views.mixing import Mix, viewed

_MAKER = "map_batches' function"


class MapBatches(Computed):
    """A function of each batch."""

    remedy = "Treat each row on its own. For sizes that differ, return a list of arrays."

    def __init__(self, source: Reader, fn: Callable[[Tree], Tree]) -> None:
        super().__init__(source)
        self._fn, self.returns_views = fn, False

    def __len__(self) -> int:
        return len(self.sources[0])

    def describe(self, rows: np.ndarray, hints: Hints) -> Tree:
        return batch_spec(self._fn(self.sources[0].as_input(rows, hints)), len(rows), _MAKER)

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        columns = self.columns(rows, hints)
        leaves, structure = jax.tree.flatten(self.sources[0].as_input(rows, hints))
        for part in slices(len(rows), hints.batch):
            batch = [leaf[part] for leaf in leaves]
            columns.put_batch(part.start, len(batch[0]), self._fn(structure.unflatten(batch)), _MAKER)
        return columns.batch

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return [Code(self._fn)]


@overload
def map_batches(data: Mix, fn: Callable[[Tree], Tree]) -> Mix: ...
@overload
def map_batches(data: Tree, fn: Callable[[Tree], Tree]) -> Source: ...
def map_batches(data: Tree, fn: Callable[[Tree], Tree]) -> Source | Mix:
    """View `data` through `fn`, which takes and returns a pytree of NumPy arrays and must treat each row on its own.

    A list in the result is one leaf, with a value for each row: text, or ragged arrays. A mix gives a mix.

    Examples:
        >>> jaxload.map_batches(range(4), lambda x: {"square": x * x})[[3, 1]]
        {'square': array([9, 1])}
    """
    if not callable(fn):
        raise TypeError(f"map_batches(data, fn) needs a function as fn, not {fn!r:.80}.")
    return viewed(data, lambda source: MapBatches(source, fn))


@overload
def map_rows(data: Mix, fn: Callable[[Tree], Tree], *, ragged: bool = False) -> Mix: ...
@overload
def map_rows(data: Tree, fn: Callable[[Tree], Tree], *, ragged: bool = False) -> Source: ...
def map_rows(data: Tree, fn: Callable[[Tree], Tree], *, ragged: bool = False) -> Source | Mix:
    """View `data` through `fn(example)`, which must not be random. `ragged` lets the sizes of its arrays differ.

    Examples:
        >>> jaxload.map_rows(np.array(["a", "bcd"]), len)[:]
        array([1, 3])
    """
    if not callable(fn):
        raise TypeError(f"map_rows(data, fn) needs a function as fn, not {fn!r:.80}.")
    return viewed(data, lambda source: MapRows(source, fn, ragged, "map_rows' function"))
