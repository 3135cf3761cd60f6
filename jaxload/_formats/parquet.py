"""Parquet files."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxload._arrays import overlaps
from jaxload._formats import lakes
from jaxload._formats.arrow_types import (
    ArrowType,
    Path,
    are_integer_and_float,
    is_list,
    merged,
    name_of,
    pa,
    plain,
    schema_from_text,
)
from jaxload._formats.choices import Columns, chosen, listed
from jaxload._formats.columns import Converter
from jaxload._formats.footers import ParquetFile
from jaxload._formats.survey import Survey
from jaxload._formats.tables import Table
from jaxload._hints import Hints
from jaxload._source.source import Source
from jaxload._storage.indexes import Index, indexed
from jaxload._storage.listing import Listing, Storage
from jaxload._storage.paths import PathLike, Paths


class Parquet(Table):
    """A dict of columns. A chunk is a row group."""

    def __init__(self, storage: Storage, listing: Listing, columns: Columns, fill: Any, ragged: Columns, index: Any):
        parts = {file: ParquetFile(file) for file in storage.data_files(listing)}
        files, wanted, self._parts = list(parts), listed(columns), list(parts.values())
        names = None if wanted is None else set(wanted)
        indexes = indexed(files, ("parquet", wanted), lambda f, how: parts[f].scan(names, how), index, storage)
        self._coarse = any(each.facts["far"] for each in indexes)
        if self._coarse and any(each.facts["fine"] for each in indexes):
            raise ValueError(
                f"The INT96 dates of {files[0].name} and its fellows have both nanoseconds and years beyond 2262, "
                "which no NumPy date holds together. Leave those columns out with columns=."
            )
        schemas = [schema_from_text(each.facts["schemas"][self._coarse]) for each in indexes]
        self._partitions = {k: v for k, v in lakes.partitions(listing).items() if k not in schemas[0].names}
        survey = Survey()
        for each in indexes:
            survey.merge(Survey.from_json(each.facts["survey"]))
        schema = self._common_schema(schemas, indexes, columns, survey)
        for name in chosen(ragged, schema.names, files[0].name) if ragged else ():
            survey.add_widths((name,), [0, 1])
        super().__init__(listing, files, [each.table for each in indexes], Converter(schema, survey, fill))

    def _common_schema(self, schemas: list[Any], indexes: Sequence[Index], columns: Columns, survey: Survey) -> Any:
        """A file with no rows has no say: pandas gives its columns any type."""
        filled = [number for number, each in enumerate(indexes) if len(each.table)] or [0]
        names = [part.file.name for part in self._parts]
        mixed: set[Path] = set()

        def fields(number: int) -> dict[str, ArrowType]:
            own = {
                f.name: f.type
                for f in schemas[number]
                if columns is not None or not f.name.startswith("__index_level_")
            }
            own |= {name: values.type for name, values in self._partitions.items()}
            return {name: own[name] for name in chosen(columns, list(own), names[number])}

        def unified(integers: set[Path]) -> Any:
            def clash(path: Path, one: ArrowType, other: ArrowType) -> ArrowType:
                if not are_integer_and_float(one, other):
                    raise misfit(f"column {name_of(path)!r} is {other} in one and {one} in the other")
                mixed.add(path)
                return pa.int64() if path in integers else pa.float64()

            def misfit(how: str) -> ValueError:
                return ValueError(
                    f"{names[number]} does not fit {names[filled[0]]}: {how}. Pass the columns that they share."
                )

            types = fields(filled[0])
            for number in filled[1:]:
                if schemas[number] is not schemas[filled[0]]:
                    if (own := fields(number)).keys() != types.keys():
                        raise misfit(f"their columns are {list(own)} and {list(types)}")
                    types = {name: merged(kind, own[name], (name,), clash) for name, kind in types.items()}
            return pa.schema(types)

        schema = unified(set())
        for name, values in self._partitions.items():
            survey.add(pa.table({name: values.take(filled)}), lambda place: names[filled[place]])
        for number in filled:  # a column of nulls has no type, so its footer was not asked
            for name in (name for name, kind in fields(number).items() if pa.types.is_null(kind)):
                survey.nulls.setdefault((name,), f"{names[number]}, row 0")
        # Integers beside floats become floats only if none is rounded. Otherwise the floats must be integers.
        for number in filled if mixed else ():
            suspects = sorted({str(path[0]) for path in mixed} & set(indexes[number].facts["large"]))
            for group in indexes[number].table[:, 2].tolist() if suspects else ():
                survey.large |= Survey().add(self._parts[number].read(group, suspects, False), str, True).large
        if integers := mixed & survey.large:
            schema = unified(integers)
            some = pa.schema([field for field in schema if any(path[0] == field.name for path in integers)])
            for number in filled:
                firsts = np.cumsum([0, *indexes[number].table[:, 0]]).tolist()
                for group, first in zip(indexes[number].table[:, 2].tolist(), firsts):
                    survey.add(self._read(number, group, some), lambda row: f"{names[number]}, row {first + row}")  # noqa: B023
        return schema

    def _read(self, file: int, group: int, schema: Any) -> Any:
        part = self._parts[file]
        table = part.read(group, [name for name in schema.names if name not in self._partitions], self._coarse)
        columns = []
        for field in schema:
            if field.name in self._partitions:
                columns.append(pa.repeat(self._partitions[field.name][file], table.num_rows))
                continue
            column = table[field.name]
            try:
                columns.append(column if column.type == field.type else [_cast(x, field.type) for x in column.chunks])
            except pa.ArrowException as error:
                raise ValueError(
                    f"Column {field.name!r} is {column.type} in {part.file.name}, and does not fit the {field.type} "
                    f"of the other files ({error}). Leave it out with columns=, or read the files apart."
                ) from None
        return pa.table([pa.chunked_array(column, field.type) for column, field in zip(columns, schema)], schema=schema)

    def decode(self, chunk: int, hints: Hints) -> Any:
        table = self._read(int(self.file_of[chunk]), self.chunks.item(chunk, 2), self.schema)
        self.converter.confirm(table, lambda row: self.origin(int(self.chunk_starts[chunk]) + row))
        return table

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        files = [file for file, _, _ in overlaps(self.starts, start, stop)]
        return *super().facts(start, stop), {name: x.take(files).to_pylist() for name, x in self._partitions.items()}


def _cast(array: Any, kind: ArrowType) -> Any:
    """A cast that raises if it would change a value. Arrow's own cannot reorder a struct, or make one from nulls."""
    if array.type == kind or pa.types.is_null(array.type):
        return array if array.type == kind else pa.nulls(len(array), kind)
    if isinstance(kind, pa.FixedShapeTensorType):
        return pa.ExtensionArray.from_storage(kind, _cast(plain(array), kind.storage_type))
    array, nulls = plain(array), array.is_null() if array.null_count else None
    if pa.types.is_struct(kind):
        return pa.StructArray.from_arrays(
            [_cast(array.field(f.name), f.type) for f in kind], fields=list(kind), mask=nulls
        )
    if is_list(kind) and is_list(array.type):
        bounds = np.cumsum([0, *array.value_lengths().fill_null(0).to_numpy()])
        return pa.LargeListArray.from_arrays(bounds, _cast(array.flatten(), kind.value_type), mask=nulls).cast(kind)
    return array.cast(kind, safe=not pa.types.is_floating(kind))


def from_parquet(
    files: Paths,
    columns: Columns = None,
    *,
    fill: Mapping[str, Any] | None = None,
    ragged: Columns = None,
    index: PathLike | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Source:
    """Read Parquet files as a dict of columns: all of them, or those named. Folders such as `label=0/` are columns too.

    `fill` gives values for nulls. The columns named in `ragged` are ragged even if their lists have one length. What
    the footers say is kept in the folder `index`, or in the user's cache.

    Examples:
        >>> import pyarrow as pa, pyarrow.parquet as pq
        >>> pq.write_table(pa.table({"x": [1.5, 2.5], "y": [0, None]}), "table.parquet")
        >>> jaxload.from_parquet("table.parquet", ["y"], fill={"y": -1})[:]
        {'y': array([ 0, -1])}
    """
    storage = Storage(storage_options)
    listing = storage.list(files, (".parquet", ".parq", ".pq"))
    if listing.searched:
        lakes.refuse_stale_files(storage, listing)
    return Parquet(storage, listing, columns, fill, ragged, index)
