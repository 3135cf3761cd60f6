"""One Parquet file: reading its row groups, and learning about its columns from as few of them as will do."""

import contextlib
import io
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxload._arrays import offsets
from jaxload._checks import on_first_use
from jaxload._faults import DamagedFile, blaming
from jaxload._formats.arrow_types import (
    EXACT_IN_FLOAT32,
    Path,
    holds_numbers,
    is_list,
    pa,
    pc,
    plain_type,
    schema_to_text,
)
from jaxload._formats.survey import Survey
from jaxload._process import per_process
from jaxload._storage.files import File
from jaxload._storage.indexes import Index, Scanning
from jaxload._storage.remote import RemoteFile

pq = on_first_use("pyarrow.parquet", "arrow")

_TAIL_BYTES = 2**11
_SMALL_COLUMN = 2**15  # bytes of a remote file's column that are worth fetching just to look at
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 16}


class ParquetFile:
    """A Parquet file, whose footer each process reads once."""

    def __init__(self, file: File) -> None:
        self.file = file

    @per_process
    def _footer(self) -> Any:
        """Read by hand, because Arrow would fetch 64 kB for a footer of one."""
        file = self.file
        tail = file.read(max(0, file.size - _TAIL_BYTES), file.size)
        size = int.from_bytes(tail[-8:-4], "little") + 8
        if not tail.endswith(b"PAR1") or size > file.size:
            raise DamagedFile(f"{file.name} does not end as Parquet does. Check its format, or copy it again.")
        tail = file.read(file.size - size, file.size - len(tail)) + tail if size > len(tail) else tail[-size:]
        with blaming(file.name):
            return pq.read_metadata(pa.BufferReader(b"PAR1" + tail))

    def _reader(self, source: Any, coarse: bool, **options: Any) -> Any:
        unit = "us" if coarse else "ns"
        return pq.ParquetFile(source, metadata=self._footer, coerce_int96_timestamp_unit=unit, **options)

    @per_process
    def _ranges(self) -> dict[str, range]:
        """A named pandas index of evenly spaced integers, which only the footer has."""
        found = {}
        with contextlib.suppress(KeyError, TypeError, ValueError):
            for each in json.loads(self._footer.metadata[b"pandas"])["index_columns"]:
                if isinstance(each, dict) and each["name"] is not None:
                    found[str(each["name"])] = range(each["start"], each["stop"], each["step"])
        # A file that was cut or written in pieces keeps the note of another table.
        return {
            name: ids for name, ids in found.items() if len(ids) == self._footer.num_rows and name not in self._owners
        }

    @per_process
    def _firsts(self) -> np.ndarray:
        return offsets([self._footer.row_group(group).num_rows for group in range(self._footer.num_row_groups)])

    def read(self, group: int, names: list[str], coarse: bool) -> Any:
        """A row group's columns. With `coarse`, Spark's INT96 dates come in microseconds."""
        table = self._stored(group, [name for name in names if name not in self._ranges], coarse)
        for name in self._ranges.keys() & names:
            ids = self._ranges[name][self._firsts[group] : self._firsts[group + 1]]
            table = table.append_column(name, pa.array(np.arange(ids.start, ids.stop, ids.step)))
        return table

    def _stored(self, group: int, names: list[str], coarse: bool) -> Any:
        file = self.file
        if not file.remote:
            file.check()
        with blaming(file.name):
            # Arrow would fetch one column of a file at a time, and for only eight files at once.
            source = file.fetched(self._spans(group, names)) if isinstance(file, RemoteFile) else file.path
            with self._reader(source, coarse, pre_buffer=False, page_checksum_verification=True) as reader:
                table = reader.read_row_group(group, names, use_threads=False).select(names)
            if table.num_rows != (claimed := self._footer.row_group(group).num_rows):
                raise ValueError(f"row group {group} has {table.num_rows} rows and claims {claimed}")
        file.check()
        return table

    @per_process
    def _owners(self) -> list[str]:
        """For each leaf that is stored, the column that it belongs to."""
        return [path[0] for path in self._reader(io.BytesIO(), False).reader.column_paths]

    def _spans(self, group: int, names: list[str]) -> Iterator[tuple[int, int]]:
        """Where some columns of a row group lie."""
        chunks, wanted = self._footer.row_group(group), set(names)
        for number, name in enumerate(self._owners):
            if name in wanted:
                chunk = chunks.column(number)
                start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
                yield start, start + chunk.total_compressed_size

    def scan(self, wanted: set[str] | None, scanning: Scanning) -> Index:
        """Each row group's rows and decoded bytes, and what the columns hold."""
        footer, name = self._footer, self.file.name
        with blaming(name):
            readers = [self._reader(io.BytesIO(), coarse) for coarse in (False, True)]
            schema, paths = readers[0].schema_arrow, readers[0].reader.column_paths
        groups = [
            (index, group) for index in range(footer.num_row_groups) if (group := footer.row_group(index)).num_rows
        ]
        rows = np.array([group.num_rows for _, group in groups], np.int64)
        survey, sizes, looks = Survey(), np.zeros_like(rows), dict[int, set[str]]()
        dates, large = set(), set()
        stored = (leaf for field in schema for leaf in _leaves(field.type, (field.name,), True))
        for number, (column, *_), (path, kind) in zip(range(len(paths)), paths, stored):
            if (wanted is not None and column not in wanted) or not groups:
                continue
            chunks = [group.column(number) for _, group in groups]
            sizes += [
                max(c.total_uncompressed_size, c.num_values * _VALUE_BYTES.get(c.physical_type, 8)) for c in chunks
            ]
            for place in self._worth_a_look(path, kind, chunks, rows, survey):
                looks.setdefault(place, set()).add(column)
            if chunks[0].physical_type == "INT96":
                dates.add(column)
            elif kind is not None and pa.types.is_integer(kind) and not all(map(_surely_small, chunks)):
                large.add(column)

        def look(place: int) -> Survey:
            table, first = self.read(groups[place][0], sorted(looks[place]), False), int(rows[:place].sum())
            scanning.advance(self.file.size / len(groups))
            return Survey().add(table, lambda row: f"{name}, row {first + row}")

        for found in scanning.threads.map(look, sorted(looks), slow=True):
            survey.merge(found)
        counted = {column: ids for column, ids in self._ranges.items() if wanted is None or column in wanted}
        large |= {column for column, ids in counted.items() if max(abs(ids.start), abs(ids.stop)) > EXACT_IN_FLOAT32}
        sizes += 8 * rows * len(counted)
        more = [pa.field(column, pa.int64()) for column in self._ranges]
        facts = {
            "schemas": [schema_to_text(pa.schema([*reader.schema_arrow, *more])) for reader in readers],
            "survey": survey.to_json(),
            "large": sorted(large),
            **self._int96([index for index, _ in groups], sorted(dates)),
        }
        return Index(np.column_stack([rows, sizes, np.array([index for index, _ in groups], np.int64)]), facts)

    def _worth_a_look(self, path: Path, kind: Any, chunks: list[Any], rows: np.ndarray, survey: Survey) -> list[int]:
        """The row groups to decode, to learn the widths of a leaf's lists and to find a forbidden null."""
        if kind is None:
            return []
        strict = None in path or pa.types.is_integer(kind) or pa.types.is_boolean(kind)
        nulls = [place for place, c in enumerate(chunks) if strict and c.is_stats_set and c.statistics.null_count]
        if None not in path:
            return nulls[:1]
        widths = set((counts := np.array([chunk.num_values for chunk in chunks])) / rows)
        flat, outer = path.count(None) == 1, path[: path.index(None)]
        gaps = np.array([chunk.statistics.null_count or 0 if chunk.is_stats_set else 0 for chunk in chunks])
        but_for_nulls = set(
            ((counts - gaps) / np.maximum(1, rows - gaps))[rows > gaps]
        )  # a null list counts as a value
        if flat and not any(len(each) == 1 and min(each).is_integer() for each in (widths, but_for_nulls)):
            survey.add_widths(outer, [0, 1])  # the counts alone show that the lists differ
            return nulls[:1]
        # Lists of one average length may still differ, and only reading them all can tell. That is too much to ask of
        # each host that is to fetch only its share.
        if not self.file.remote or sum(chunk.total_compressed_size for chunk in chunks) <= _SMALL_COLUMN:
            return list(range(len(chunks)))
        if flat and not nulls:
            survey.add_widths(outer, [int(min(widths))])
            return []
        return [0, *nulls[:1]]

    def _int96(self, groups: list[int], names: list[str]) -> dict[str, bool]:
        """Whether some of Spark's dates lie beyond what nanoseconds can count, and whether some need nanoseconds."""
        far = fine = False
        for group in groups if names else ():
            both = (self.read(group, names, coarse).columns for coarse in (False, True))
            for nanos, micros in zip(*([x for column in columns for x in _dates(column)] for columns in both)):
                if nanos.type != micros.type:
                    nanos, micros = (x.cast(pa.int64()).drop_null().to_numpy() for x in (nanos, micros))
                    inside = nanos // 1000 == micros
                    far, fine = far or not inside.all(), fine or bool((nanos[inside] % 1000).any())
        return {"far": far, "fine": fine}


def _surely_small(chunk: Any) -> bool:
    known = chunk.is_stats_set and chunk.statistics.has_min_max
    return known and max(chunk.statistics.max, -chunk.statistics.min) <= EXACT_IN_FLOAT32


def _leaves(kind: Any, path: Path, arrays: bool) -> Iterator[tuple[Path, Any]]:
    """Each leaf that Parquet stores, with its type, or None if it comes back inside Python values."""
    kind = plain_type(kind)
    if is_list(kind):
        yield from _leaves(kind.value_type, (*path, None), arrays and holds_numbers(kind))
    elif kind.num_fields:
        for field in map(kind.field, range(kind.num_fields)):
            yield from _leaves(field.type, (*path, field.name), arrays and pa.types.is_struct(kind))
    else:
        yield path, kind if arrays else None


def _dates(column: Any) -> Iterator[Any]:
    if is_list(column.type):
        yield from _dates(pc.list_flatten(column))
    elif pa.types.is_struct(column.type):
        for child in column.flatten():
            yield from _dates(child)
    elif pa.types.is_timestamp(column.type):
        yield column
