"""Tables: in memory, and in Parquet files."""

import importlib
import sys
from typing import Any

import jax

from jaxload._checks import optional
from jaxload._progress import progress
from jaxload._read import chunked
from jaxload._read.data import Data
from jaxload._read.files import File, Storage, blaming
from jaxload._read.source import Source
from jaxload._read.views import joined

_EVIDENCE = 10_000  # rows


def arrow_tools() -> tuple[Any, Any]:
    """pyarrow, and the module of ours that needs it."""
    return optional("pyarrow", "arrow"), importlib.import_module("jaxload._read.columns")


def from_arrow(table: Any) -> Source:
    """Read a pyarrow, pandas, Polars or Hugging Face table as a dict of columns.

    Examples:
        >>> import pyarrow as pa
        >>> jaxload.from_arrow(pa.table({"x": [[1, 2], [3, 4]], "name": ["a", "b"]}))[1]
        {'name': 'b', 'x': array([3, 4])}
    """
    pa, columns = arrow_tools()
    if (pandas := sys.modules.get("pandas")) and isinstance(table, pandas.DataFrame):
        table = pa.Table.from_pandas(table, preserve_index=any(name is not None for name in table.index.names))
    elif hasattr(table, "with_format") and hasattr(table, "features") and hasattr(table, "__len__"):
        table = _from_hugging_face(table)
    elif not hasattr(table, "__arrow_c_stream__"):
        raise TypeError(
            f"from_arrow takes a pyarrow, pandas, Polars or Hugging Face table, not a {type(table).__name__}. "
            "For a DatasetDict, choose a split; for a lazy frame, collect it."
        )
    table = pa.table(table)
    survey = columns.Survey().add(table, "row {}".format)
    survey.check(table.schema)
    # Pieces cost time in every batch, so a small table is joined. A large one, which may be mapped, is not copied.
    small = table.nbytes <= chunked.MEMORY
    pieces = [table] if small else [pa.table(batch) for batch in table.to_batches()]
    return joined([Data(survey.convert(piece)) for piece in pieces], ["the table"] * len(pieces))


def _from_hugging_face(dataset: Any) -> Any:
    if dataset.format["type"] == "custom":
        raise ValueError("This dataset has a transform, which its table does not show. Use jaxload.from_rows(dataset).")
    dataset = dataset.with_format("arrow", columns=dataset.format["columns"])
    if dataset.data.nbytes > chunked.MEMORY and getattr(dataset, "_indices", True) is not None:
        dataset = dataset.flatten_indices()  # after select, filter or shuffle, each row would be a piece of its own
    return dataset[:]


def from_parquet(files: Any, columns: Any = None, *, storage_options: dict[str, Any] | None = None) -> Source:
    """Read Parquet files as a dict of columns: all of them, or those named.

    Examples:
        >>> import pyarrow as pa, pyarrow.parquet as pq
        >>> pq.write_table(pa.table({"x": [1.5, 2.5], "y": [0, 1]}), "table.parquet")
        >>> jaxload.from_parquet("table.parquet", ["y"])[:]
        {'y': array([0, 1])}
    """
    (pa, tools), storage = arrow_tools(), Storage(storage_options)
    parts = storage.each(lambda file: _Parquet(file, columns), storage.files(files, (".parquet", ".parq", ".pq")))
    schema = parts[0].schema
    for part in parts[1:]:
        try:
            if set(part.schema.names) != set(schema.names):
                raise pa.ArrowInvalid(f"their columns are {schema.names} and {part.schema.names}")
            schema = pa.unify_schemas([schema, part.schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise ValueError(
                f"{part.file.name} does not fit {parts[0].file.name}: {error}. Pass the columns that they share."
            ) from None
    groups = [(part, index) for part in parts for index, size in enumerate(part.sizes) if size]

    def read(number: int, names: list[str], survey: Any) -> Any:
        part, index = groups[number]
        table, first = part.read(index, pa.schema([schema.field(name) for name in names])), sum(part.sizes[:index])
        survey.add(table, lambda row: f"{part.file.name}, row {first + row}").check(schema)
        return table

    survey, telling = tools.Survey(), _telling_groups(groups, schema)
    with progress("Indexing", len(telling)) as advance:
        for number, names in telling.items():
            read(number, sorted(names), survey)
            advance(1)

    def load(number: int) -> Any:
        table = read(number, schema.names, own := tools.Survey())
        survey.confirm(own, groups[number][0].file.name)
        return survey.convert(table)

    template = survey.convert(tools.empty_table(schema))
    if not jax.tree.leaves(template):
        raise ValueError(f"{parts[0].file.name} has no columns with values.")
    return chunked.Chunked([part.sizes[index] for part, index in groups], load, template)


class _Parquet:
    def __init__(self, file: File, columns: Any) -> None:
        (pa, tools), self.file = arrow_tools(), file
        with file.open() as stream, blaming(file.name):
            reader = optional("pyarrow.parquet", "arrow").ParquetFile(stream)
            self.metadata, schema = reader.metadata, reader.schema_arrow
            self.paths = list(map(tuple, reader.reader.column_paths))
        stored = [name for name in schema.names if columns is not None or not name.startswith("__index_level_")]
        self.schema = pa.schema([schema.field(name) for name in tools.chosen(columns, stored, file.name)])
        self.sizes = [self.metadata.row_group(index).num_rows for index in range(self.metadata.num_row_groups)]

    def read(self, index: int, schema: Any) -> Any:
        file = self.file
        with file.open() as stream, blaming(file.name):
            reader = optional("pyarrow.parquet", "arrow").ParquetFile(
                stream if file.remote else file.path,
                metadata=self.metadata,
                pre_buffer=file.remote,
                page_checksum_verification=True,
            )
            with reader:
                table = reader.read_row_group(index, schema.names, use_threads=False).select(schema.names).cast(schema)
            if table.num_rows != self.sizes[index]:
                raise ValueError(f"row group {index} has {table.num_rows} rows and claims {self.sizes[index]}")
        file.check()
        return table


def _telling_groups(groups: list[tuple[_Parquet, int]], schema: Any) -> dict[int, set[str]]:
    """The row groups and columns to decode at once, to learn which lists are ragged and to find forbidden nulls.

    The footers count each group's values and nulls, so few groups need a look: the first rows, and the first group
    whose counts differ from theirs.
    """
    telling: dict[int, set[str]] = {}
    usual_width: dict[Any, float] = {}
    explained, wanted, rows = set(), set(schema.names), 0
    for number, (part, index) in enumerate(groups):
        group = part.metadata.row_group(index)
        for leaf, path in enumerate(part.paths):
            if path[0] not in wanted:
                continue
            column, is_list = group.column(leaf), part.metadata.schema.column(leaf).max_repetition_level > 0
            width = column.num_values / group.num_rows
            other_width = width != usual_width.setdefault(path, width)
            strict = is_list or column.physical_type in ("INT32", "INT64", "BOOLEAN")
            has_nulls = strict and column.is_stats_set and bool(column.statistics.null_count)
            news = (other_width or has_nulls) and (path, other_width, has_nulls) not in explained
            if news or (is_list and rows < _EVIDENCE):
                telling.setdefault(number, set()).add(path[0])
                explained.add((path, other_width, has_nulls))
        rows += group.num_rows
    return telling
