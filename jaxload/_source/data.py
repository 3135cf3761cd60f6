"""A user's pytree as one source."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree, leaf_name, leaf_names
from jaxload._hints import Hints
from jaxload._source.arrays import Array, DeviceArray, Range, RowIds
from jaxload._source.foreign import foreign
from jaxload._source.reader import Reader
from jaxload._source.source import Source, check_column
from jaxload._source.spec import as_array, exactly
from jaxload._storage.files import LocalFile

_LIST_HINT = "A list is a pytree, not rows: wrap rows in np.asarray(rows) or jaxload.from_rows(rows)."


class Data(Reader):
    """Sources of one length, side by side in a pytree."""

    def __init__(self, structure: Any, sources: Sequence[Reader]) -> None:
        super().__init__(*sources)
        self.structure = structure
        for index, source in enumerate(sources):
            if len(source) != len(sources[0]):
                raise ValueError(
                    f"Every leaf needs the same number of rows, but {leaf_name(structure, 0)} has {len(sources[0])} "
                    f"and {leaf_name(structure, index)} has {len(source)}. Cut them to one length. {_LIST_HINT}"
                )
        self._reads, self._places = _with_kin_together(sources)

    @classmethod
    def of(cls, readers: Tree) -> Reader:
        sources, structure = jax.tree.flatten(readers)
        return readers if isinstance(readers, Reader) else cls(structure, sources)

    def __len__(self) -> int:
        return len(self.sources[0])

    @functools.cached_property
    def spec(self) -> Tree:
        return self.structure.unflatten([source.spec for source in self.sources])

    def _each(self, read: Callable[[Reader], Any], hints: Hints) -> list[Any]:
        return hints.threads.map(read, self._reads, slow=True) if self.remote else list(map(read, self._reads))

    def _tree(self, found: list[Tree]) -> Tree:
        if self._places:
            found = [found[read] if within is None else found[read][within] for read, within in self._places]
        return self.structure.unflatten(found)

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        return self._tree(self._each(lambda source: source.read(rows, hints), hints))

    def runs(self, starts: np.ndarray, length: int, hints: Hints) -> Tree:
        return self._tree(self._each(lambda source: source.runs(starts, length, hints), hints))

    def examples(self, rows: np.ndarray, hints: Hints) -> Callable[[int], Tree]:
        if not self.computes:
            return super().examples(rows, hints)
        parts = self._each(lambda source: source.examples(rows, hints), hints)
        return lambda index: self._tree([part(index) for part in parts])

    def check(self, start: int, stop: int, hints: Hints) -> None:
        for source in self._reads:
            source.check(start, stop, hints)

    def walk(self) -> Iterator[Reader]:
        yield self
        for source in self._reads:
            yield from source.walk()

    def lengths(self) -> np.ndarray | None:
        return self.sources[0].lengths()

    def end_to_end(self) -> Reader | None:
        parts = [part for source in self.sources if (part := source.end_to_end()) is not None]
        alike = len(parts) == len(self.sources) and len(set(map(len, parts))) == 1
        return Data(self.structure, parts) if alike else None

    def column(self, name: str) -> Reader:
        tree = self.structure.unflatten(self.sources)
        if isinstance(name, str):  # `where` also asks by place
            check_column(name, tree)
        return as_reader(tree[name])

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return leaf_names(self.structure.unflatten(self.sources))

    def __reduce__(self) -> Any:  # JAX's own structures cannot always be pickled
        return _restored, (type(self), self.structure.unflatten(self.sources), {**vars(self), "structure": None})


def _with_kin_together(sources: Sequence[Reader]) -> tuple[Sequence[Reader], list[tuple[int, int | None]] | None]:
    """What to read, so that columns of one source share a read; and if any do, where each source's rows then are."""
    families: dict[int, list[int]] = {}
    for index, source in enumerate(sources):
        families.setdefault(-index if source.kin is None else id(source.kin), []).append(index)
    if len(families) == len(sources):
        return sources, None
    reads, places = list[Reader](), dict[int, tuple[int, int | None]]()
    for family in families.values():
        views, alone = [sources[index] for index in family], len(family) == 1
        places |= {index: (len(reads), None if alone else within) for within, index in enumerate(family)}
        reads.append(views[0] if alone else views[0].together(views))
    return reads, [places[index] for index in range(len(sources))]


def _restored(kind: type[Data], readers: Tree, state: dict[str, Any]) -> Data:
    data = object.__new__(kind)
    vars(data).update(state, structure=jax.tree.structure(readers))
    return data


def as_reader(data: Tree) -> Reader:
    """Whatever a user passed as the data."""
    leaves, structure = jax.tree.flatten(data)
    if not leaves:
        raise ValueError(f"The data holds no arrays: {data!r}. {_LIST_HINT}")
    sources = []
    for index, leaf in enumerate(leaves):
        try:
            sources.append(_leaf_reader(leaf))
        except TypeError as error:
            raise TypeError(f"{leaf_name(structure, index)} {error}") from None
    if structure.num_nodes == 1:
        return sources[0]
    reader = Data(structure, sources)
    if order := reader.text_order:  # a range only numbers the rows, and like listings are in like order
        paired = (source.text_order for source in sources if not isinstance(source, Range))
        if any(other is None or other.numeric != order.numeric for other in paired):
            raise ValueError(
                f"Folders and globs are sorted as text, which puts {order.example}, so these rows may not match the "
                "other leaves of the data. Pass the files as a list, in the order that you mean."
            )
    return reader


def apart_from_devices(reader: Reader) -> tuple[Reader, Tree]:
    """The data with row ids in place of each `jax.Array` leaf, and a pytree prefix with those arrays, else None."""
    if isinstance(reader, DeviceArray):
        return RowIds(len(reader)), reader.array
    if type(reader) is Data and any(isinstance(source, DeviceArray) for source in reader.sources):
        on_host, arrays = zip(*map(apart_from_devices, reader.sources))
        return Data(reader.structure, on_host), reader.structure.unflatten(arrays)
    return reader, None


def _leaf_reader(leaf: Any) -> Reader:
    """Errors are sentences that lack their subject, the leaf's name."""
    if type(leaf) is np.ndarray and leaf.ndim:
        return Array(leaf)
    if isinstance(leaf, Source):
        return leaf if isinstance(leaf, Reader) else foreign(leaf)
    if isinstance(leaf, range):
        return Range(leaf)
    if isinstance(leaf, str | bytes | os.PathLike):
        raise TypeError(f"is {leaf!r:.80}, which has no rows. Open files with from_npy or the like. {_LIST_HINT}")
    if hasattr(leaf, "to_numpy") and {"pandas", "polars"} & {
        kind.__module__.split(".")[0] for kind in type(leaf).mro()
    }:
        leaf = _from_frame(leaf)
    if hasattr(leaf, "toarray") and hasattr(leaf, "nnz"):
        raise TypeError("is sparse. Pass jaxload.map_batches(range(x.shape[0]), lambda ids: x[ids].toarray()).")
    shape = getattr(leaf, "shape", None)
    if shape is None and hasattr(leaf, "keys") and all(isinstance(name, str) for name in _names(leaf)):
        return _variables(leaf)
    if shape == () or not hasattr(leaf, "__getitem__") or not (shape or hasattr(leaf, "__len__")):
        remedy = getattr(leaf, "remedy", _LIST_HINT)
        raise TypeError(f"is {leaf!r:.80}, but a leaf must be an array with rows, a range or a source. {remedy}")
    if isinstance(leaf, jax.Array):
        return DeviceArray(leaf)
    if not isinstance(leaf, np.ndarray):
        return foreign(leaf)
    watched = isinstance(leaf, np.memmap) and leaf.mode == "r" and leaf.filename and os.path.exists(leaf.filename)
    try:
        return Array(as_array(leaf), LocalFile(os.fspath(leaf.filename)) if watched else None)  # type: ignore
    except ValueError:
        raise TypeError("has masked values, which only floats can show. Pass array.filled(value).") from None


def _names(group: Any) -> Iterable[Any]:
    """A user's own source may have `keys` of some other kind."""
    libraries = {"xarray", "zarr", "h5py", "numpy", "collections", "datasets", "builtins"}
    return group.keys() if {kind.__module__.split(".")[0] for kind in type(group).mro()[:-1]} & libraries else [None]


def _variables(group: Any) -> Reader:
    """An xarray `Dataset`, a Zarr or HDF5 group, or another mapping of arrays."""
    members = {name: group[name] for name in _names(group)}
    axes = {each.dims[:1] for each in members.values() if isinstance(getattr(each, "dims", None), tuple)} - {()}
    if len(axes) > 1:
        raise TypeError(f"has variables along the different axes {sorted(axes)}. Choose those that share one.")
    return as_reader(members)


def _from_frame(table: Any) -> np.ndarray:
    """A pandas or Polars column, or a frame as one array."""
    if hasattr(table, "isna") and not hasattr(table, "hasnans") and len(table.shape) == 1:  # as `.values` may give
        table = sys.modules["pandas"].Series(table)
    values, flat = table.to_numpy(), len(table.shape) == 1
    if not flat and values.dtype == object and all(isinstance(x, np.dtype) and x.kind in "biuf" for x in table.dtypes):
        values = table.to_numpy(np.result_type(*table.dtypes))  # pandas makes objects of bools beside numbers
    if not flat and values.dtype == object:
        raise TypeError("is a DataFrame whose columns make no one numeric array. Pass jaxload.from_arrow(frame).")
    columns = [table] if flat else (c for _, c in table.items()) if hasattr(table, "items") else table.get_columns()
    for column in columns:
        missing = column.hasnans if hasattr(column, "hasnans") else column.null_count()
        own = (column.dropna() if hasattr(column, "dropna") else column.drop_nulls()) if missing else column
        if (own := own.to_numpy()).dtype.kind in "iub" and missing:
            raise TypeError(f"has missing values in the {column.dtype} column {column.name!r}. Fill or drop them.")
        if own.dtype.kind in "iu" and exactly(own, values.dtype) is None:
            raise TypeError(
                f"is a DataFrame whose column {column.name!r} would be rounded in one array of floats. "
                "Pass jaxload.from_arrow(frame), which keeps each column's type."
            )
        if missing and values.dtype == object and hasattr(column, "isna"):  # pandas has several ways to say so
            values = np.where(column.isna(), None, values)
    return values
