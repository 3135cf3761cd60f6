"""JSON Lines."""

import dataclasses
import io
import itertools
import json
import marshal
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxload._checks import on_first_use
from jaxload._faults import DamagedFile, blaming
from jaxload._formats.arrow_types import (
    EXACT_IN_FLOAT32,
    ArrowType,
    Path,
    are_integer_and_float,
    is_list,
    is_number,
    is_python,
    pa,
    pc,
    python_type,
    types_of,
)
from jaxload._formats.choices import Columns, listed
from jaxload._formats.survey import Survey
from jaxload._formats.tables import TextFormat, TextTable
from jaxload._formats.text import Block, block_size, blocks
from jaxload._formats.values import infer, to_arrow
from jaxload._process import process_wide
from jaxload._source.source import Source
from jaxload._storage.files import File
from jaxload._storage.listing import Storage
from jaxload._storage.paths import PathLike, Paths

arrow_json = on_first_use("pyarrow.json", "arrow")

_SAMPLE_BYTES = 2**14
_SPARSEST = 200  # cells of a table for each value that is there

# Python's parser holds the GIL. Threads that ran it together would gain nothing, and each would hold a block's objects.
_python_turn = process_wide(threading.Lock)


@dataclasses.dataclass(frozen=True)
class _Json(TextFormat):
    """Python's parser says what a line holds. Arrow's, which is faster, takes the blocks where it is sure to agree."""

    names: tuple[str, ...] | None

    def split(self, file: File) -> tuple[Any, Iterator[Block]]:
        return None, blocks(file, block_size(file))

    def lines(self, block: Block, head: Any) -> Sequence[int]:
        return [number for number, line in enumerate(block.data.split(b"\n"), block.line) if line.strip()]

    def parse(self, block: Block, head: Any, schema: Any = None) -> Any:
        sample = block._replace(data=block.data[: block.data.find(b"\n", _SAMPLE_BYTES) + 1 or None])
        guess = schema or ()
        if len(sample.data) < len(block.data):
            guess = self._by_python(sample, None).schema if schema is None else schema
            if (table := self._by_arrow(block, guess, surveyed=schema is not None)) is not None:
                return table
        with _python_turn():
            return self._by_python(block, schema, [field.name for field in guess if is_python(field.type)])

    def _by_python(self, block: Block, schema: Any, of_objects: Sequence[str] = ()) -> Any:
        rows = list(_objects(block, of_objects))
        names = dict.fromkeys(itertools.chain.from_iterable(rows)) if schema is None else schema.names
        names = list(names if self.names is None else filter(set(self.names).__contains__, names))
        if self.names is None and schema is None and len(names) * len(rows) > _SPARSEST * sum(map(len, rows)) > 0:
            raise ValueError(
                f"{block.file.name} has {len(names)} keys from line {block.line} on, most of them in very few lines. "
                "Choose the columns with columns=, or parse each line yourself, with from_lines and map_rows."
            )
        columns = {name: [row.get(name) for row in rows] for name in names}
        kinds = {name: infer(values) for name, values in columns.items()} if schema is None else types_of(schema)
        with blaming(f"{block.file.name}, from line {block.line} on,", "Values may be nested 2,000 levels deep."):
            arrays = {name: to_arrow(values, kinds[name]) for name, values in columns.items()}
        return pa.table(arrays) if arrays else pa.table({"": pa.nulls(len(rows))}).select([])

    def _by_arrow(self, block: Block, schema: Any, surveyed: bool) -> Any:
        """None if there is any doubt. In a block that has been `surveyed`, the values are known to fit `schema`."""
        kinds = [kind for field in schema for kind in _nested(field.type)]
        choosing = surveyed or self.names is not None  # then Arrow passes over unknown keys, in structs too
        inner_nulls = sum(map(pa.types.is_null, kinds)) > sum(map(pa.types.is_null, schema.types))
        if not kinds or inner_nulls or any(map(is_python, kinds)):
            return None
        if not surveyed and choosing and (len(schema) < len(self.names or ()) or any(map(pa.types.is_struct, kinds))):
            return None
        starts, sizes = block.spans()
        if (np.frombuffer(block.data, np.uint8)[starts[sizes > 0]] != ord("{")).any():
            return None
        try:
            table = arrow_json.read_json(
                pa.BufferReader(block.data),
                arrow_json.ReadOptions(use_threads=False, block_size=len(block.data) + 1),
                arrow_json.ParseOptions(schema, unexpected_field_behavior="ignore" if choosing else "error"),
            )
            table.validate(full=True)
        except pa.ArrowException:
            return None
        doubtful = not surveyed and any(_doubtful(chunk) for column in table.columns for chunk in column.chunks)
        return None if doubtful or table.num_rows != np.count_nonzero(sizes) else table

    def clash(self, path: Path, one: ArrowType, other: ArrowType) -> ArrowType:
        return pa.float64() if are_integer_and_float(one, other) else python_type()

    def settle(self, kind: ArrowType, path: Path, survey: Survey) -> ArrowType:
        if pa.types.is_struct(kind) and path not in survey.nulls:
            return pa.struct((field.name, self.settle(field.type, (*path, field.name), survey)) for field in kind)
        if is_list(kind):
            inner = self.settle(kind.value_type, (*path, None), survey)
            even = is_list(inner) and survey.width((*path, None), inner) is not None
            return pa.list_(inner) if even or is_number(inner) else python_type()
        rounded = pa.types.is_floating(kind) and path in survey.large
        return python_type() if rounded or pa.types.is_struct(kind) else kind


def _objects(block: Block, of_objects: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Each line's object. The columns `of_objects` are marshalled at once, while they are in the processor's cache."""
    decode = json.JSONDecoder().decode
    for number, line in enumerate(io.BytesIO(block.data), block.line):
        if not line.isspace():
            try:
                if type(row := decode(line.rstrip(b"\r\n").decode())) is not dict:
                    raise ValueError(f"it is a {type(row).__name__}")
                for name in of_objects:
                    if (value := row.get(name)) is not None:
                        row[name] = marshal.dumps(value)
            except (ValueError, RecursionError) as error:
                raise DamagedFile(
                    f"{block.file.name}, line {number}, is not a JSON object ({getattr(error, 'msg', error)}): "
                    f"{line.decode(errors='replace').rstrip()[:60]!r}. JSON Lines has one whole object on each line."
                ) from None
            yield row


def _nested(kind: ArrowType) -> Iterator[ArrowType]:
    yield kind
    for index in range(0 if is_python(kind) else kind.num_fields):
        yield from _nested(kind.field(index).type)


def _doubtful(array: Any) -> bool:
    """Whether a null in a struct may be a missing key, or a float a large integer."""
    if pa.types.is_struct(array.type):
        return any(child.null_count or _doubtful(child) for child in array.flatten())
    if is_list(array.type):
        return _doubtful(array.flatten())
    return pa.types.is_floating(array.type) and (pc.max(pc.abs(array)).as_py() or 0) > EXACT_IN_FLOAT32


class JsonLines(TextTable):
    """A dict of columns, with a row for each line."""


def from_jsonl(
    files: Paths,
    columns: Columns = None,
    *,
    fill: Mapping[str, Any] | None = None,
    index: PathLike | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Source:
    """Read files with a JSON object on each line as a dict of columns: all of them, or those named.

    A column that no array can hold exactly gives what `json.loads` does. `fill` gives values for nulls and missing
    keys. The index is kept in the folder `index`, or in the user's cache.

    Examples:
        >>> _ = pathlib.Path("rows.jsonl").write_text('{"x": [1, 2]}\\n{"x": [3, 4], "y": 5}\\n')
        >>> jaxload.from_jsonl("rows.jsonl", fill={"y": -1})[[0]]
        {'x': array([[1, 2]]), 'y': array([-1])}
    """
    storage = Storage(storage_options)
    listing = storage.list(files, (".jsonl", ".ndjson", ".json"), one_kind=True)
    return JsonLines(_Json(listed(columns)), storage, listing, columns, fill, index)
