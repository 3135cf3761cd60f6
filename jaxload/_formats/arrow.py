"""Tables in memory."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxload._arrays import Tree, objects
from jaxload._formats.arrow_types import pa
from jaxload._formats.columns import Converter
from jaxload._formats.survey import Survey
from jaxload._source.concat import joined
from jaxload._source.data import as_reader
from jaxload._source.reader import Reader
from jaxload._source.source import Source

LARGEST_COPY = 256 * 2**20


def from_arrow(table: Any, *, fill: Mapping[str, Any] | None = None) -> Source:
    """Read a pyarrow, pandas, Polars or Hugging Face table as a dict of columns. `fill` gives values for nulls.

    Examples:
        >>> import pyarrow as pa
        >>> jaxload.from_arrow(pa.table({"x": [[1, 2], [3, 4]], "name": ["a", "b"]}))[1]
        {'name': 'b', 'x': array([3, 4])}
    """
    as_they_are: dict[str, np.ndarray] = {}
    if (pandas := sys.modules.get("pandas")) and isinstance(table, pandas.DataFrame):
        odd = {name: column for name, column in table.items() if column.dtype == object and not _arrow_holds(column)}
        as_they_are = {str(name): objects(column.tolist()) for name, column in odd.items()}
        keep_index = any(name is not None for name in table.index.names)
        table = pa.Table.from_pandas(table.drop(columns=list(odd)), preserve_index=keep_index)
    elif hasattr(table, "with_format") and hasattr(table, "features") and hasattr(table, "__len__"):
        table = _from_hugging_face(table)
    elif not hasattr(table, "__arrow_c_stream__"):
        raise TypeError(
            f"from_arrow takes a pyarrow, pandas, Polars or Hugging Face table, not a {type(table).__name__}. "
            "For a DatasetDict, choose a split; for a lazy frame, collect it."
        )
    table = pa.table(table)
    # Pieces cost time in every batch, so a small table is joined. A large one, which may be mapped, is not copied.
    if small := table.get_total_buffer_size() <= LARGEST_COPY:
        table = table.combine_chunks()
    converter = Converter(table.schema, Survey().add(table, "row {}".format), fill)
    if as_they_are or small:
        return _reader(converter.convert(table) | as_they_are)
    return joined([_reader(converter.convert(pa.table(batch))) for batch in table.to_batches()], None)


def _reader(columns: Tree) -> Reader:
    reader = as_reader(columns)
    for column in reader.sources:
        column.stays_home = True
    return reader


def _arrow_holds(column: Any) -> bool:
    """Whether Arrow gives back a pandas column of objects as it is. It would add keys to dicts, and round integers."""
    values = column.dropna().tolist()
    try:
        array = pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return False
    if set(map(type, values)) <= {list, dict, int, float, bool, str, bytes}:
        return _same(array.to_pylist(), values)
    return True


def _same(given: Any, written: Any) -> bool:
    """Whether only small integers have changed, to floats."""
    if given != written and repr(given) != repr(written):
        return False
    if isinstance(written, dict):
        return _same(list(map(given.get, written)), list(written.values()))
    if isinstance(written, list):
        return set(map(type, given)) == set(map(type, written)) <= {int, str} or all(map(_same, given, written))
    return type(given) is type(written) or (type(written) is int and int(np.float32(written)) == written)


def _from_hugging_face(dataset: Any) -> Any:
    if dataset.format["type"] == "custom":
        raise ValueError("This dataset has a transform, which its table does not show. Use jaxload.from_rows(dataset).")
    dataset = dataset.with_format("arrow", columns=dataset.format["columns"])
    # After select, filter or shuffle, the library would make each row a piece of its own.
    if (indices := getattr(dataset, "_indices", None)) is not None:
        if dataset.data.table.get_total_buffer_size() > LARGEST_COPY:
            return dataset.flatten_indices()[:]
        with contextlib.suppress(pa.ArrowNotImplementedError):  # Arrow cannot take from string views
            return dataset.data.table.select(dataset[:1].column_names).take(indices.column(0))
    return dataset[:]
