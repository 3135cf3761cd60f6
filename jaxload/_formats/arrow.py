"""Tables in memory."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxload._arrays import objects
from jaxload._formats.arrow_types import combined, is_list, pa
from jaxload._formats.columns import Converter
from jaxload._formats.pieces import from_pieces
from jaxload._formats.survey import Survey
from jaxload._source.data import as_reader
from jaxload._source.source import Source

LARGEST_COPY = 256 * 2**20
_LEAST_SHARE = 0.05  # of a table's rows; fewer are quicker to copy than the table is to open
_SAMPLE_ROWS = 1000


def from_arrow(table: Any, *, fill: Mapping[str, Any] | None = None) -> Source:
    """Read a pyarrow, pandas, Polars or Hugging Face table as a dict of columns. `fill` gives values for nulls.

    Examples:
        >>> import pyarrow as pa
        >>> jaxload.from_arrow(pa.table({"x": [[1, 2], [3, 4]], "name": ["a", "b"]}))[1]
        {'name': 'b', 'x': array([3, 4])}
    """
    as_they_are: dict[str, np.ndarray] = {}
    ids = survey = None
    if (pandas := sys.modules.get("pandas")) and isinstance(table, pandas.DataFrame):
        odd = {name: column for name, column in table.items() if column.dtype == object and not _arrow_holds(column)}
        as_they_are = {str(name): objects(column.tolist()) for name, column in odd.items()}
        keep_index = any(name is not None for name in table.index.names)
        table = pa.Table.from_pandas(table.drop(columns=list(odd)), preserve_index=keep_index)
    elif hasattr(table, "with_format") and hasattr(table, "features") and hasattr(table, "__len__"):
        table, ids, survey = _from_hugging_face(table)
    elif not hasattr(table, "__arrow_c_stream__"):
        raise TypeError(
            f"from_arrow takes a pyarrow, pandas, Polars or Hugging Face table, not a {type(table).__name__}. "
            "For a DatasetDict, choose a split; for a lazy frame, collect it."
        )
    # `pa.table` would cut all of a table's columns wherever any one is cut, and copy some.
    table = _small_columns_joined(table if isinstance(table, pa.Table) else pa.table(table))
    converter = _InPlace(table.schema, survey or _survey(table), fill)
    columns = {
        name: jax.tree.map(
            lambda *pieces: from_pieces(pieces, ids), *(converter.column(piece, (name,)) for piece in column.chunks)
        )
        for name, column in zip(table.column_names, table.columns)
    }
    reader = as_reader(columns | as_they_are)
    for column in reader.sources:
        column.stays_home = True
    return reader


class _InPlace(Converter):
    """Leaves other values in Arrow until they are read, since the table may be far larger than memory."""

    def other_values(self, array: Any) -> Any:
        # `fill` makes the lists of some pieces large, and all must be alike.
        return array.cast(pa.large_list(array.type.value_type)) if is_list(array.type) else array


def _survey(table: Any) -> Survey:
    return Survey().add(table, "row {}".format)


def _small_columns_joined(table: Any) -> Any:
    """Pieces cost time in every batch, so the smallest columns are joined. Others may be mapped, and are not copied."""
    # Arrow can fail on a piece of no rows.
    columns = [pa.chunked_array(list(filter(len, column.chunks)), column.type) for column in table.columns]
    room = LARGEST_COPY
    for size, place in sorted((column.get_total_buffer_size(), place) for place, column in enumerate(columns)):
        if columns[place].num_chunks != 1 and (room := room - size) >= 0:
            columns[place] = combined(columns[place])
    return pa.table(columns, table.column_names)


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


def _from_hugging_face(dataset: Any) -> tuple[Any, np.ndarray | None, Survey | None]:
    """Its table. If the dataset is only some rows of that, also their ids and their survey."""
    if dataset.format["type"] == "custom":
        raise ValueError("This dataset has a transform, which its table does not show. Use jaxload.from_rows(dataset).")
    dataset = dataset.with_format("arrow", columns=dataset.format["columns"])
    if (indices := getattr(dataset, "_indices", None)) is None:
        return dataset[:], None, None
    # After select, filter or shuffle, the library would make each row a piece of its own.
    table, ids = dataset.data.table.select(dataset[:1].column_names), indices.column(0).to_numpy().astype(np.int64)
    if table.get_total_buffer_size() <= LARGEST_COPY:
        with contextlib.suppress(pa.ArrowNotImplementedError):  # Arrow cannot take from string views
            return table.take(ids), None, None
        return dataset[:], None, None
    # The rows that were left out must not decide a column's type. If a sample is like the whole, they do not.
    if len(ids) >= _LEAST_SHARE * len(table) and (sample := _survey(dataset[:_SAMPLE_ROWS])).is_like(_survey(table)):
        return table, ids, sample
    return dataset.flatten_indices()[:], None, None
