"""JSON Lines."""

import bisect
import json
from typing import Any

import jax
import numpy as np

from jaxload._checks import optional
from jaxload._read.chunked import Chunked
from jaxload._read.files import COMPRESSED, Storage
from jaxload._read.lines import Block, BlockIndex
from jaxload._read.source import Source
from jaxload._read.tables import arrow_tools
from jaxload._threads import CORES, ahead

_SUFFIXES = [kind + packing for kind in (".jsonl", ".ndjson", ".json") for packing in ("", *COMPRESSED)]


def from_jsonl(files: Any, columns: Any = None, *, storage_options: dict[str, Any] | None = None) -> Source:
    """Read files with a JSON object on each line as a dict of columns: all of them, or those named.

    Examples:
        >>> _ = pathlib.Path("rows.jsonl").write_text('{"x": [1, 2]}\\n{"x": [3, 4]}\\n')
        >>> jaxload.from_jsonl("rows.jsonl")[[1]]
        {'x': array([[3, 4]])}
    """
    pa, tools = arrow_tools()
    index = BlockIndex(Storage(storage_options).files(files, _SUFFIXES))
    wanted = [columns] if isinstance(columns, str) else columns

    def infer(item: tuple[Block, bytes]) -> tuple[Block, bytes, Any]:
        return *item, _parse(*item, wanted, None)

    # A column's type and shape must hold for every row, so all are parsed once before any is served.
    schema, survey, sizes, firsts = pa.schema([]), tools.Survey(), [], {}
    for block, data, table in ahead(infer, index.scan(), min(CORES, 4), 4):
        try:
            schema = pa.unify_schemas([schema, _without_dates(table.schema)], promote_options="permissive")
        except pa.ArrowException as error:
            _parse(block, data, wanted, schema)  # this finds the line
            raise ValueError(f"{block.file.name}, from line {block.line}, changes a column's type: {error}.") from None
        survey.add(table, lambda row, block=block, data=data: _where(block, data, row))
        sizes.append(table.num_rows)
        if table.num_rows and table.schema not in firsts:
            firsts[table.schema] = _where(block, data, 0)
    if not schema.names and not sum(sizes):
        raise ValueError(f"{index.files[0].name} has no rows, so its columns are unknown. Pass files with rows.")
    names = tools.chosen(columns, schema.names, index.files[0].name)
    schema = pa.schema([schema.field(name) for name in names])
    for seen, where in firsts.items():  # a key that a whole block lacks is null there
        lacking = pa.Table.from_pylist([{}], schema).select(sorted(set(names) - set(seen.names)))
        survey.add(lacking, lambda _, where=where: where)
    survey.check(schema)

    def load(number: int) -> Any:
        block, data = index.blocks[number], index.read(number)
        table = _parse(block, data, names, schema)
        tools.Survey().add(table, lambda row: _where(block, data, row)).check(schema)
        return survey.convert(table)

    return Chunked(sizes, load, survey.convert(tools.empty_table(schema)))


def _parse(block: Block, data: bytes, names: list[str] | None, schema: Any) -> Any:
    (pa, _), reader = arrow_tools(), optional("pyarrow.json", "arrow")
    if not data or data.isspace():
        return pa.table({})
    try:
        table = reader.read_json(
            pa.BufferReader(data),
            reader.ReadOptions(use_threads=False, block_size=len(data) + 1),
            reader.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore" if schema else "infer"),
        )
    except pa.ArrowException:
        table = _parse_slowly(block, data, names, schema)
    if names is not None:
        table = table.select(sorted(set(names) & set(table.column_names)))
    _check_integers(block, data, table)
    return table


def _parse_slowly(block: Block, data: bytes, names: list[str] | None, schema: Any) -> Any:
    """Python's parser takes the NaN that Python writes, skips faults in unwanted columns, and finds a bad line."""
    pa, rows = arrow_tools()[0], _objects(block, data)
    if names is not None:
        rows = [{name: row[name] for name in names if name in row} for row in rows]

    def convert(count: int) -> Any:
        try:
            values = pa.array(rows[:count], schema and pa.struct(schema))
            return (
                pa.Table.from_struct_array(values)
                if values.type.num_fields
                else pa.table({"": pa.nulls(count)}).select([])
            )
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            return error

    if isinstance(table := convert(len(rows)), Exception):
        row = bisect.bisect(range(1, len(rows) + 1), False, key=lambda count: isinstance(convert(count), Exception))
        raise ValueError(
            f"{_where(block, data, row)} does not fit the other lines: {convert(row + 1)}. Give each key one type of "
            "value, or leave it out with columns=."
        )
    return table


def _objects(block: Block, data: bytes) -> list[dict[str, Any]]:
    """The slow parse, which can say where a fault is."""
    rows = []
    for number, line in enumerate(data.split(b"\n"), block.line):
        if line.strip():
            try:
                rows.append(json.loads(line.decode()))
                if not isinstance(rows[-1], dict):
                    raise ValueError(f"it is a {type(rows[-1]).__name__}")
            except (ValueError, RecursionError) as error:
                raise ValueError(
                    f"{block.file.name}, line {number}, is not a JSON object ({getattr(error, 'msg', error)}): "
                    f"{line[:60]!r}. JSON Lines has one whole object on each line."
                ) from None
    return rows


def _check_integers(block: Block, data: bytes, table: Any) -> None:
    """Arrow reads an integer as a float if it is beyond int64 or among floats, which may round it in silence."""
    largest = arrow_tools()[1].largest_float
    columns = zip(table.column_names, table.columns)
    if floats := [name for name, column in columns if any(largest(chunk) >= 2**53 for chunk in column.chunks)]:
        for row, values in enumerate(_objects(block, data)):
            for name in floats:
                if huge := [x for x in jax.tree.leaves(values.get(name)) if type(x) is int and float(x) != x]:
                    raise ValueError(
                        f"Column {name!r} holds {huge[0]} at {_where(block, data, row)}. It is beyond int64 or among "
                        "floats, and would be rounded. Write it as a string, or leave the column out with columns=."
                    )


def _where(block: Block, data: bytes, row: int) -> str:
    filled = np.flatnonzero([bool(line.strip()) for line in data.split(b"\n")])
    return f"{block.file.name}, line {block.line + filled[min(row, len(filled) - 1)]}"


def _without_dates(kind: Any) -> Any:
    """Arrow takes strings that look like dates for timestamps. JSON has no dates: they stay strings."""
    pa, _ = arrow_tools()
    if isinstance(kind, pa.Schema | pa.StructType):
        fields = [field.with_type(_without_dates(field.type)) for field in kind]
        return pa.schema(fields) if isinstance(kind, pa.Schema) else pa.struct(fields)
    if pa.types.is_list(kind):
        return pa.list_(_without_dates(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind
