"""Arrow tables as NumPy columns."""

import json
import marshal
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxload._arrays import Tree, offsets
from jaxload._formats.arrow_types import (
    ArrowType,
    Path,
    combined,
    encoding,
    is_list,
    is_number,
    is_python,
    name_of,
    pa,
    pc,
    plain,
    plain_type,
)
from jaxload._formats.choices import checked_fill
from jaxload._formats.survey import Survey, Where
from jaxload._source.ragged import Ragged, sizes_of


class Converter:
    """Turns chunks of one table into the same leaves, as its `survey` decides. Nulls take their values in `fill`."""

    def __init__(self, schema: Any, survey: Survey, fill: Mapping[str, Any] | None) -> None:
        if len(set(schema.names)) < len(schema.names):
            raise ValueError(f"Columns need names of their own, but these are {schema.names}. Rename them.")
        self.schema, self.survey = schema, Survey().merge(survey)
        paths = {name_of(path): (path, kind) for field in schema for path, kind in _leaves(field.type, (field.name,))}
        self.fill = checked_fill(fill, list(paths))
        for name, value in self.fill.items():
            path, kind = paths[name]
            if is_list(plain_type(kind)) and self._null_at(path, survey):
                self.survey.add_widths(path, [len(_list_for_null(value))])
            try:
                self._filled(pa.nulls(1, kind if is_python(kind) else plain_type(kind)), path)
            except (pa.ArrowException, OverflowError, TypeError) as error:
                raise ValueError(f"fill gives {value!r} for {name!r}, which holds {kind} ({error}).") from None
        self.refuse_nulls(survey)

    def _null_at(self, path: Path, survey: Survey) -> str | None:
        """A null struct hides what is inside it."""
        places = [path] if None in path else [path[:length] for length in range(len(path), 0, -1)]
        return next(filter(None, map(survey.nulls.get, places)), None)

    def refuse_nulls(self, survey: Survey) -> None:
        """Refuse a null in a place that has no way to show one."""
        for field in self.schema if survey.nulls else ():
            for leaf, kind in _leaves(field.type, (field.name,)):
                for path in self._strict_paths(kind, leaf):
                    value = self.fill.get(name := name_of(path))
                    helps = value is not None and (
                        path == leaf or not (isinstance(value, list) or path in survey.widths)
                    )
                    if (where := self._null_at(path, survey)) and not helps:
                        raise ValueError(
                            f"Column {name!r} has no value at {where}, and an integer, bool or list cannot be null. "
                            f"Pass fill={{{name!r}: ...}} with a value for such places, or leave the column out."
                        )

    def _strict_paths(self, kind: ArrowType, path: Path) -> Iterator[Path]:
        kind = plain_type(kind)
        if is_list(kind) and self._even_inside(kind.value_type, (*path, None)):
            yield path
            yield from self._strict_paths(kind.value_type, (*path, None))
        elif pa.types.is_integer(kind) or pa.types.is_boolean(kind):
            yield path

    def confirm(self, table: Any, where: Where) -> None:
        """Hold a chunk that the survey did not see to what it found."""
        found = Survey().add(table, where)
        self.refuse_nulls(found)
        for path, widths in found.widths.items():
            if len(known := self.survey.widths.get(path, set())) == 1 and widths != known:
                raise ValueError(
                    f"Column {name_of(path)!r} has lists of {sorted(widths)} values near {where(0)}, but the files' "
                    f"footers suggest {min(known)}. Pass ragged=[{path[0]!r}]."
                )

    def convert(self, table: Any) -> dict[str, Tree]:
        """A chunk as a dict of arrays and `Ragged` columns."""
        return {name: self.column(combined(column), (name,)) for name, column in zip(table.column_names, table.columns)}

    def column(self, array: Any, path: Path) -> Tree:
        """The leaves of the array at `path`."""
        tensor, python = array.type if isinstance(array.type, pa.FixedShapeTensorType) else None, is_python(array.type)
        array = self._filled(array if python else plain(array), path)
        kind = (array := plain(array)).type
        if pa.types.is_struct(kind):
            return {field.name: self.column(child, (*path, field.name)) for field, child in zip(kind, array.flatten())}
        if is_number(kind):
            return array.to_numpy(zero_copy_only=False)
        if stored_as := "marshal" if python else encoding(kind):
            array = array.cast(pa.large_binary())
            _, bounds, values = array.buffers()
            starts = np.frombuffer(bounds or bytes(8), np.int64)[array.offset :][: len(array)]
            sizes = pc.binary_length(array).fill_null(-1).to_numpy().astype(np.int64)
            return Ragged(stored_as, np.frombuffer(values or b"", np.uint8), starts, sizes[:, None])
        if is_list(kind) and self._even_inside(kind.value_type, (*path, None)):
            values = self.column(array.flatten(), (*path, None))
            if (width := self.survey.width(path, kind)) is not None:
                rows = values.reshape(len(array), *(tensor.shape if tensor else (width, *values.shape[1:])))
                return rows.transpose(0, *np.add(tensor.permutation, 1)) if tensor and tensor.permutation else rows
            lengths = pc.list_value_length(array).to_numpy().astype(np.int64)
            shapes = np.column_stack([lengths, *(np.full_like(lengths, size) for size in values.shape[1:])])
            return Ragged("array", values.ravel(), offsets(sizes_of(shapes))[:-1], shapes, values.shape[1:])
        return self.other_values(array)

    def other_values(self, array: Any) -> Any:
        """A leaf for values that only Python's objects can show."""
        return Ragged.of_bytes("pickle", [pickle.dumps(value) for value in array.to_pylist()])

    def _even_inside(self, kind: ArrowType, path: Path) -> bool:
        kind = plain_type(kind)
        if is_list(kind):
            return self.survey.width(path, kind) is not None and self._even_inside(kind.value_type, (*path, None))
        return is_number(kind)

    def _filled(self, array: Any, path: Path) -> Any:
        value, kind = self.fill.get(name_of(path)), array.type
        if (
            value is None
            or pa.types.is_struct(kind)
            or (path[-1] is None and (is_list(kind) or isinstance(value, list)))
        ):
            return array
        if pa.types.is_null(kind):
            return pa.array([value]).take(np.zeros(len(array), np.int64))
        if not array.null_count:
            return array
        if is_python(kind):
            stored = marshal.dumps(json.loads(json.dumps(value)))
            return pa.ExtensionArray.from_storage(kind, array.storage.fill_null(stored))
        if is_list(kind):
            value = _list_for_null(value)
            array = array.cast(pa.large_list(kind.value_type))
        if (filling := pa.array([value], array.type)).to_pylist() != [value] and pa.types.is_integer(kind):
            raise TypeError("it is no integer")
        places = np.where(array.is_null().to_numpy(zero_copy_only=False), len(array), np.arange(len(array)))
        return pa.concat_arrays([array, filling]).take(places)


def _list_for_null(value: Any) -> list[Any]:
    """A scalar fills the nulls inside lists, and leaves a null list empty."""
    return value if isinstance(value, list) else []


def _leaves(kind: ArrowType, path: Path) -> Iterator[tuple[Path, ArrowType]]:
    if pa.types.is_struct(plain_type(kind)):
        for field in plain_type(kind):
            yield from _leaves(field.type, (*path, field.name))
    else:
        yield path, kind
