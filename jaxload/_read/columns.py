"""Arrow arrays as NumPy columns. Import this only once pyarrow is known to be there."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxload._arrays import Tree, offsets
from jaxload._read.ragged import Ragged

Path = tuple[str | None, ...]  # field names, with None for a step into a list
Where = Callable[[int], str]  # describes a row of a table, for errors

_types = pa.types


class Survey:
    """What holds for a column over a whole source: whether its lists have one length, and where it has a null."""

    def __init__(self) -> None:
        self.widths: dict[Path, set[int]] = {}
        self.nulls: dict[Path, str] = {}

    def add(self, table: pa.Table, where: Where) -> "Survey":
        for name, column in zip(table.column_names, table.columns):
            start = 0
            for chunk in column.chunks:
                self._visit(chunk, (name,), lambda row, start=start: where(start + row))  # type: ignore[misc]
                start += len(chunk)
        return self

    def _visit(self, array: pa.Array, path: Path, where: Where) -> None:
        array = _plain(array)
        if array.null_count and path not in self.nulls:
            self.nulls[path] = where(pc.index(array.is_null(), True).as_py())
        if _types.is_struct(array.type):
            for field, child in zip(array.type, array.flatten()):
                self._visit(child, (*path, field.name), where)
        elif _is_list(array.type) and len(array) > array.null_count:
            lengths = pc.list_value_length(array).fill_null(0).to_numpy()
            self.widths.setdefault(path, set()).update((int(lengths.min()), int(lengths.max())))
            self._visit(
                array.flatten(), (*path, None), lambda i: where(int(np.cumsum(lengths).searchsorted(i, "right")))
            )

    def width(self, path: Path, kind: pa.DataType) -> int | None:
        widths = {kind.list_size} if _types.is_fixed_size_list(kind) else self.widths.get(path, set())
        return next(iter(widths)) if len(widths) == 1 else None

    def check(self, schema: pa.Schema) -> None:
        """Refuse a null in a place that has no way to show one."""
        for field in schema:
            for path in self._strict_paths(field.type, (field.name,)):
                for length in range(len(path), 0, -1):  # a null struct or list hides what is inside it
                    if where := self.nulls.get(path[:length]):
                        raise ValueError(
                            f"Column {_name(path)!r} has no value at {where}, and an integer, bool or list cannot be "
                            "null. Fill or drop such rows, or leave the column out."
                        )

    def _strict_paths(self, kind: pa.DataType, path: Path) -> Iterator[Path]:
        kind = _plain_type(kind)
        if _types.is_struct(kind):
            for field in kind:
                yield from self._strict_paths(field.type, (*path, field.name))
        elif _is_list(kind) and _holds_numbers(kind):
            yield path
            yield from self._strict_paths(kind.value_type, (*path, None))
        elif _types.is_integer(kind) or _types.is_boolean(kind):
            yield path

    def convert(self, table: pa.Table) -> dict[str, Tree]:
        """A surveyed and checked table as a dict of arrays and `Ragged` columns."""
        if len(set(table.column_names)) < table.num_columns:
            raise ValueError(f"Columns need names of their own, but these are {table.column_names}. Rename them.")
        return {
            name: self._column(_combined(column), (name,)) for name, column in zip(table.column_names, table.columns)
        }

    def _column(self, array: pa.Array, path: Path) -> Tree:
        tensor = array.type if isinstance(array.type, pa.FixedShapeTensorType) else None
        array = _plain(array)
        kind = array.type
        if _types.is_struct(kind):
            return {field.name: self._column(child, (*path, field.name)) for field, child in zip(kind, array.flatten())}
        if _is_number(kind):
            return array.to_numpy(zero_copy_only=False)
        if encoding := _encoding(kind):
            array = array.cast(pa.large_binary())
            _, bounds, values = array.buffers()
            starts = np.frombuffer(bounds or bytes(8), np.int64)[array.offset :][: len(array)]
            sizes = pc.binary_length(array).fill_null(-1).to_numpy().astype(np.int64)
            return Ragged(encoding, np.frombuffer(values or b"", np.uint8), starts, sizes[:, None])
        if _is_list(kind) and self._even_inside(kind.value_type, (*path, None)):
            values = self._column(array.flatten(), (*path, None))
            if (width := self.width(path, kind)) is not None:
                rows = values.reshape(len(array), *(tensor.shape if tensor else (width, *values.shape[1:])))
                return rows.transpose(0, *np.add(tensor.permutation, 1)) if tensor and tensor.permutation else rows
            lengths = pc.list_value_length(array).to_numpy().astype(np.int64)
            shapes = np.column_stack([lengths, *(np.full_like(lengths, size) for size in values.shape[1:])])
            return Ragged("array", values.ravel(), offsets(shapes.prod(axis=1))[:-1], shapes)
        return Ragged.of_bytes("pickle", [pickle.dumps(value) for value in array.to_pylist()])

    def _even_inside(self, kind: pa.DataType, path: Path) -> bool:
        kind = _plain_type(kind)
        if _is_list(kind):
            return self.width(path, kind) is not None and self._even_inside(kind.value_type, (*path, None))
        return _is_number(kind)

    def confirm(self, part: "Survey", name: str) -> None:
        """Hold a part that was not surveyed to the widths of those that were."""
        for path, widths in part.widths.items():
            if len(known := self.widths.get(path, set())) == 1 and widths != known:
                raise ValueError(
                    f"Column {_name(path)!r} has lists of {sorted(widths)} values in {name}, but of {min(known)} in "
                    "the rows that fixed its shape. Read the whole table with from_arrow, which looks at every row."
                )


def _name(path: Path) -> str:
    return ".".join(filter(None, path))


def _combined(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks == 1:
        return column.chunk(0)
    return pa.concat_arrays(column.chunks) if column.num_chunks else pa.nulls(0, _undictionaried(column.type))


def _undictionaried(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if _types.is_dictionary(kind) else kind


def _plain_type(kind: pa.DataType) -> pa.DataType:
    kind = _undictionaried(kind)
    return getattr(kind, "storage_type", kind)


def _plain(array: pa.Array) -> pa.Array:
    array = getattr(array, "storage", array)
    if _types.is_dictionary(array.type):
        words = array.dictionary  # Arrow cannot take from string views
        words = words.cast(pa.large_string()) if _types.is_string_view(words.type) else _plain(words)
        return words.take(array.indices)
    return array


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not _types.is_map(kind)


def _is_number(kind: pa.DataType) -> bool:
    tests = _types.is_integer, _types.is_floating, _types.is_boolean, _types.is_timestamp, _types.is_date
    return any(test(kind) for test in tests) or _types.is_duration(kind)


def _holds_numbers(kind: pa.DataType) -> bool:
    kind = _plain_type(kind)
    return _holds_numbers(kind.value_type) if _is_list(kind) else _is_number(kind)


def _encoding(kind: pa.DataType) -> str | None:
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return "text"
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or _types.is_fixed_size_binary(kind):
        return "bytes"
    return None


def chosen(columns: Any, available: list[str], name: str) -> list[str]:
    """The names that a `columns=` argument stands for."""
    names = available if columns is None else [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
    known = set(available)
    if missing := [column for column in names if column not in known]:
        raise ValueError(f"{name} has no column {missing[0]!r}. Choose columns among {available}.")
    if not names:
        raise ValueError(f"No columns are left to read from {name}, which has {available}.")
    return names


def empty_table(schema: pa.Schema) -> pa.Table:
    return pa.Table.from_batches([], schema)


def largest_float(array: pa.Array) -> float:
    """The largest magnitude among the floats in an array, at any depth."""
    if _types.is_struct(array.type):
        return max(map(largest_float, array.flatten()), default=0)
    if _is_list(array.type):
        return largest_float(array.flatten())
    return (pc.max(pc.abs(array)).as_py() or 0) if _types.is_floating(array.type) else 0
