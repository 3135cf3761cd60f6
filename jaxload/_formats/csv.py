"""CSV and its kin."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxload._checks import checked_int, on_first_use
from jaxload._faults import DamagedFile
from jaxload._formats.arrow_types import (
    ArrowType,
    Path,
    are_integer_and_float,
    combined,
    name_of,
    pa,
    pc,
    python_type,
    types_of,
)
from jaxload._formats.cells import all_typed
from jaxload._formats.choices import Columns, chosen, listed
from jaxload._formats.quoting import check_quotes, fields_of, records_of, unfinished
from jaxload._formats.signs import mixed_type, signs_of
from jaxload._formats.survey import Survey, Where
from jaxload._formats.tables import TextFormat, TextTable
from jaxload._formats.text import Block, block_size, blocks
from jaxload._source.source import Source
from jaxload._storage.files import File
from jaxload._storage.listing import Storage
from jaxload._storage.paths import PathLike, Paths

arrow_csv = on_first_use("pyarrow.csv", "arrow")

_DELIMITERS = ",\t;|"
_SAMPLE = 30  # records


@dataclasses.dataclass(frozen=True)
class _Csv(TextFormat):
    """Arrow splits the fields, and `all_typed` gives each column a type."""

    names: tuple[str, ...] | None
    delimiter: str | None
    decimal: str
    skip_lines: int
    text: tuple[str, ...]
    quotes: bool
    filled: tuple[str, ...]

    def split(self, file: File) -> tuple[Any, Iterator[Block]]:
        first = next(blocks(file, 2**16), Block(file, 0, 1, b""))
        first.check_text()
        rest = b"".join(first.data.split(b"\n", self.skip_lines)[self.skip_lines :])
        first = Block(file, first.start + len(first.data) - len(rest), 1 + self.skip_lines, rest)
        delimiter, line, end, fields = self._header(first)
        names = [field.decode() for field in fields]
        names = next(csv.reader([delimiter.join(names)], delimiter=delimiter)) if self.quotes else names
        header = [name.strip() for name in names]
        if len(set(named := list(filter(None, header)))) < len(named):
            raise ValueError(f"{file.name}, line {line}, names a column twice: {header}. Rename one.")
        if all(re.fullmatch(r"-?[\d.]+(e.+)?", name) for name in named) and named != list(map(str, range(len(named)))):
            raise ValueError(f"{file.name}, line {line}, has numbers where the columns' names belong. Add a header.")
        chosen(self.names, named, file.name)
        start = first.start + end

        def rows() -> Iterator[Block]:
            size = block_size(file, len(header))
            for block in blocks(file, size, lambda data: unfinished(data, delimiter) if self.quotes else 0):
                skipped = block.data[: max(0, start - block.start)]
                yield Block(
                    file, block.start + len(skipped), block.line + skipped.count(10), block.data[len(skipped) :]
                )

        return [delimiter, header], rows()

    def _header(self, block: Block) -> tuple[str, int, int, list[bytes]]:
        """The delimiter that cuts the first records into the most fields alike, and the first record."""
        samples = {
            each: [
                (line, record.end(), fields_of(record[0], each, self.quotes))
                for line, record in itertools.islice(records_of(block, each, self.quotes), _SAMPLE)
            ]
            for each in self.delimiter or (each for each in _DELIMITERS if each == "," or each.encode() in block.data)
        }
        if not all(samples.values()):
            raise ValueError(f"{block.file.name} has no header. Begin it with a line of the columns' names.")

        def fit(delimiter: str) -> tuple[float, int]:
            counts = [len(fields) for _, _, fields in samples[delimiter]]
            usual = max(counts[::-1], key=counts.count)
            return counts.count(usual) / len(counts) * (usual > 1), usual

        delimiter = max(samples, key=fit)
        (agreement, usual), records = fit(delimiter), samples[delimiter]
        if len(records[0][2]) == 1 and (agreement < 0.5 or len(records) < 3):
            delimiter, usual = self.delimiter or ",", 1
        line, end, fields = (records := samples[delimiter])[0]
        filled = [sum(bool(field.strip(b' "')) for field in each) for _, _, each in records]
        if len(fields) < usual - 1 or (fields[0] and 2 * filled[0] <= max(filled)):
            below = next((at for (at, _, _), count in zip(records, filled) if 2 * count > max(filled)), line + 1)
            raise ValueError(
                f"{block.file.name}, line {line}, names too few columns, as a title above the header would. "
                f"If the header is line {below}, pass skip_lines={below - 1}. Otherwise pass the delimiter, "
                "and put fields that hold it in quotes."
            )
        return delimiter, line, end, fields

    def lines(self, block: Block, head: Any) -> Sequence[int]:
        return [line for line, _ in records_of(block, head[0], self.quotes)]

    def parse(self, block: Block, head: Any, schema: Any = None) -> Any:
        if schema is None and self.quotes:
            check_quotes(block, head[0])
        cells, known = self._cells(block, head), {} if schema is None else types_of(schema)
        wanted = known.keys() or set(self.names or head[1]) - {""}
        texts = {name: column for name, column in zip(head[1], cells) if name in wanted}
        kinds = known | dict.fromkeys(self.text, pa.string())
        columns = all_typed(texts, kinds, self.decimal)
        for name in texts.keys() & self.filled:
            if columns[name].type == pa.string():
                columns[name] = pc.if_else(pc.equal(texts[name], ""), None, texts[name])
            elif columns[name].type == pa.float64():
                columns[name] = pc.if_else(pc.is_nan(columns[name]), None, columns[name])
        if schema is None:
            self._check(block, head, cells)
            return pa.table(columns)
        return pa.table({n: columns[n] if n in columns else pa.nulls(len(cells[0]), kind) for n, kind in known.items()})

    def _where(self, block: Block, head: Any, row: int) -> str:
        return f"{block.file.name}, line {self.lines(block, head)[row]}"

    def _cells(self, block: Block, head: Any) -> list[Any]:
        """Each column as text, without the blank rows."""
        delimiter, names = head[0], list(map(str, range(len(head[1]))))

        def odd(row: Any) -> str:
            return "error" if row.text.strip(f' \t\r"{delimiter}') else "skip"

        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(block.data or b"\n"),
                arrow_csv.ReadOptions(use_threads=False, block_size=len(block.data) + 2, column_names=names),
                arrow_csv.ParseOptions(
                    delimiter=delimiter,
                    quote_char=self.quotes and '"',
                    newlines_in_values=True,
                    invalid_row_handler=odd,
                ),
                arrow_csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid as error:
            for line, record in records_of(block, delimiter, self.quotes):
                if len(fields := fields_of(record[0], delimiter, self.quotes)) != len(names):
                    raise DamagedFile(
                        f"{block.file.name}, line {line}, has {len(fields)} fields where the header has {len(names)}. "
                        f"Put fields that hold {delimiter!r} in quotes, and remove lines that are not rows."
                    ) from None
            raise DamagedFile(f"{block.file.name} cannot be read from line {block.line} on: {error}") from None
        cells = list(map(combined, table.columns))
        blank = np.arange(table.num_rows)
        for column in cells:
            if not len(blank := blank[_blank(_some(column, blank), or_empty=len(cells) > 1)]):
                return cells
        return [column.take(np.delete(np.arange(table.num_rows), blank)) for column in cells]

    def _check(self, block: Block, head: Any, cells: list[Any]) -> None:
        named = [(name, column) for name, column in zip(head[1], cells) if name]
        again = np.arange(len(cells[0]))
        for name, column in named if len(named) > 1 else ():
            again = again[pc.ends_with(_some(column, again), name).to_numpy(False)]
            if not len(again := again[[column[row].as_py().strip("\ufeff ") == name for row in again]]):
                break
        if len(named) > 1 and len(again):
            raise ValueError(
                f"{self._where(block, head, again.item(0))}, repeats the header, as joined files do. Remove it."
            )
        for place, (name, column) in enumerate(zip(head[1], cells)):
            if name or self.names is not None:
                continue
            # pandas and R write the rows' numbers in a first column without a name.
            spare = _blank(column, or_empty=True) | (pc.ascii_is_decimal(column).to_numpy(False) & (place == 0))
            if not spare.all():
                where = self._where(block, head, int(spare.argmin()))
                raise ValueError(
                    f"{where}, has a value in column {place + 1}, which has no name. Name it, or pass columns."
                )

    def survey(self, table: Any, where: Where) -> Survey:
        survey = super().survey(table, where)
        for name, column in zip(table.column_names, table.columns):
            if name not in self.text:
                survey.signs[name] = signs_of(combined(column), self.decimal, where)
        return survey

    def clash(self, path: Path, one: ArrowType, other: ArrowType) -> ArrowType:
        return pa.float64() if are_integer_and_float(one, other) else pa.string()

    def settle(self, kind: ArrowType, path: Path, survey: Survey) -> ArrowType:
        if kind == pa.string() and (signs := survey.signs.get(name := name_of(path))):
            kind = mixed_type(name, signs)
            if kind == pa.bool_():
                survey.nulls.setdefault(path, signs["nan"])
        if pa.types.is_null(kind) and path[0] not in self.filled:  # with no number among them, NA and its like are text
            return pa.string()
        return python_type() if pa.types.is_floating(kind) and path in survey.large else kind


def _some(column: Any, rows: np.ndarray) -> Any:
    return column.take(rows) if len(rows) < len(column) else column


def _blank(column: Any, or_empty: bool) -> np.ndarray:
    """Which cells hold only spaces."""
    spaces = pc.ascii_is_space(column)
    return (pc.or_(spaces, pc.equal(column, "")) if or_empty else spaces).to_numpy(zero_copy_only=False)


class Csv(TextTable):
    """A dict of columns, with a row for each record."""


def from_csv(
    files: Paths,
    columns: Columns = None,
    *,
    delimiter: str | None = None,
    fill: Mapping[str, Any] | None = None,
    text: Columns = None,
    decimal: str = ".",
    skip_lines: int = 0,
    quotes: bool = True,
    index: PathLike | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Source:
    """Read CSV files that begin with a header as a dict of columns: all of them, or those named.

    A column is integers, floats or bools if all its cells are, and otherwise text as it was written.

    Args:
        files: A path, a folder, a glob or a list.
        columns: The columns to read.
        delimiter: By default, whichever of a comma, a tab, a semicolon and a bar fits each file.
        fill: A value for the empty cells of each column that it names.
        text: Columns to keep as text, whatever they hold.
        decimal: `","` for numbers such as `1,5`.
        skip_lines: How many lines stand above the header.
        quotes: False if quotes are ordinary characters, as in many tab-separated files.
        index: The folder that keeps the index. By default, the user's cache.
        storage_options: For the file system of a URL.

    Examples:
        >>> _ = pathlib.Path("towns.csv").write_text("code;people\\n00123;5\\n00124;\\n")
        >>> jaxload.from_csv("towns.csv", fill={"people": 0})[:]
        {'code': array(['00123', '00124'], dtype=object), 'people': array([5, 0])}
    """
    if delimiter is not None and not (len(delimiter.encode()) == 1 and delimiter not in '"\r\n'):
        raise ValueError(f"delimiter must be one ASCII character, not {delimiter!r}.")
    if decimal not in (".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}.')
    storage = Storage(storage_options)
    skip_lines, filled = checked_int("skip_lines", skip_lines), tuple(fill) if isinstance(fill, Mapping) else ()
    form = _Csv(listed(columns), delimiter, decimal, skip_lines, listed(text) or (), bool(quotes), filled)
    source = Csv(form, storage, storage.list(files, (".csv", ".tsv")), columns, fill, index)
    chosen(form.text or None, source.schema.names, source.files[0].name)
    return source
