"""Sources that users have written."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxload._arrays import Tree, distinct
from jaxload._hints import Hints
from jaxload._source.batches import batch_spec
from jaxload._source.computed import Code, Computed, slices, turn
from jaxload._source.deflated import is_deflated
from jaxload._source.libraries import GzipHdf5, Hdf5, Tensor, Zarr
from jaxload._source.reader import Reader
from jaxload._source.rows import Rows
from jaxload._source.source import Picked, Source
from jaxload._threads import Threads, users_lock

_ONE_ID = {("torch", "Dataset"), ("grain", "MapDataset")}  # given several ids, these may well give rows, but wrong ones


class Indexable(Computed):
    """A user's object with `len` and `[ids]`, which is promised one batch's ids, sorted and unique."""

    remedy = "For sizes that differ, return a list of arrays."

    def __init__(self, source: Any) -> None:
        super().__init__()
        self._source, self._name = source, f"A source ({type(source).__name__})"
        self.takes_turns = not (isinstance(source, Source) and source.thread_safe)
        with users_lock():
            self._length = len(source) if hasattr(source, "__len__") else source.shape[0]

    def __len__(self) -> int:
        return self._length

    def describe(self, rows: np.ndarray, hints: Hints) -> Tree:
        with turn(hints):
            return batch_spec(self._source[(ids := np.unique(rows))], len(ids), self._name)

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        columns = self.columns(rows, hints)
        for index, (ids, places) in enumerate(distinct(rows, hints.batch)):
            with turn(hints):
                columns.put_batch(index * hints.batch, len(ids), self._source[ids], self._name, places)
        return columns.batch

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return Code(self._source, opaque=True), start, stop


class Subclassed(Indexable):
    """A user's subclass of `Source`."""

    @functools.cached_property
    def spec(self) -> Tree:
        with turn(Hints(Threads(0), exclusive=not self._source.thread_safe)):
            return self._source.spec

    def describe(self, rows: np.ndarray, hints: Hints) -> Tree:
        with turn(hints):
            return batch_spec(self._source.take(rows.copy()), len(rows), self._name)

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        columns = self.columns(rows, hints)
        hints = hints._replace(exclusive=False, batch=len(rows) + 1) if self._source.thread_safe else hints
        for part in slices(len(rows), hints.batch):
            with turn(hints):
                columns.put_batch(part.start, len(rows[part]), self._source.take(rows[part].copy()), self._name)
        return columns.batch

    def origin(self, row: int) -> str:
        return self._source.origin(int(row))

    @functools.cached_property
    def has_files(self) -> bool:
        return type(self._source).origin is not Source.origin

    @property
    def paths(self) -> list[str]:
        return list(getattr(self._source, "paths", ()))


class _PickedColumn(Subclassed):
    """A column of a user's subclass."""

    def __init__(self, source: Picked) -> None:
        super().__init__(source)
        self.kin = source.whole

    def together(self, views: Sequence[Any]) -> Reader:
        return Subclassed(Picked(self.kin, tuple(view._source.name for view in views)))


def foreign(source: Any) -> Reader:
    """A subclass of a library's array may read in a way of its own, so it counts as the user's."""
    kind = type(source)
    names = [(each.__module__.partition(".")[0], each.__name__) for each in kind.__mro__]
    if _ONE_ID & set(names) and names[0] != ("torch", "TensorDataset") and not isinstance(source, Source):
        return Rows(source, ragged=False)
    known: dict[Any, Any] = {("h5py", "Dataset"): Hdf5, ("zarr", "Array"): Zarr, ("torch", "Tensor"): Tensor}
    own = _PickedColumn if kind is Picked else Subclassed if isinstance(source, Source) else Indexable
    reader = known.get(names[0], own)
    return (GzipHdf5 if reader is Hdf5 and is_deflated(source) else reader)(source)
