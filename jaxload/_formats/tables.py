"""For formats that decode to Arrow a chunk at a time."""

import abc
import array
import collections
import copy
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxload._arrays import Tree
from jaxload._formats.arrow_types import ArrowType, Path, merged, pa, schema_from_text, schema_to_text, types_of
from jaxload._formats.choices import Columns, chosen
from jaxload._formats.columns import Converter
from jaxload._formats.survey import Survey, Where
from jaxload._formats.text import Block
from jaxload._hints import Hints
from jaxload._process import per_process
from jaxload._source.chunked import Chunked
from jaxload._source.reader import Reader
from jaxload._source.stored import InFiles
from jaxload._storage.budget import Slot
from jaxload._storage.files import File
from jaxload._storage.indexes import Index, Scanning, indexed
from jaxload._storage.listing import Listing, Storage
from jaxload._storage.paths import PathLike
from jaxload._storage.ranges import Ranges
from jaxload._threads import Threads


class Table(Chunked, InFiles):
    """A dict of columns. `chunks[i]` has a row for each chunk of `files[i]`: its rows, its decoded bytes, and more."""

    def __init__(self, listing: Listing, files: Sequence[File], chunks: Sequence[np.ndarray], converter: Converter):
        InFiles.__init__(self, files, [int(each[:, 0].sum()) for each in chunks], listing)
        self.chunks, self.file_of = np.concatenate(chunks), np.repeat(np.arange(len(files)), list(map(len, chunks)))
        self.converter, self.schema = converter, converter.schema
        self.stays_home = True
        Chunked.__init__(self, self.chunks[:, 0], self.chunks[:, 1], self._no_rows())
        if not jax.tree.leaves(self.spec):
            raise ValueError(f"{files[0].name} has no columns with values.")

    @abc.abstractmethod
    def decode(self, chunk: int, hints: Hints) -> Any:
        """A chunk as an Arrow table of `self.schema`."""

    def _no_rows(self) -> Tree:
        return self.converter.convert(pa.Table.from_batches([], self.schema))

    def load(self, chunk: int, hints: Hints) -> Tree:
        return self.converter.convert(self.decode(chunk, hints))

    @per_process
    def _selections(self) -> dict[frozenset[str], Reader]:
        """Kept, so that every epoch finds the rows that the first has decoded."""
        return {}

    def select(self, names: Sequence[str]) -> Reader:
        if len(names) == len(self.schema):
            return self
        if (key := frozenset(names)) not in self._selections:
            view = copy.copy(self)
            view.schema = pa.schema(map(self.schema.field, sorted(names)))
            view.spec = {name: self.spec[name] for name in view.schema.names}  # type: ignore[misc]
            share = self.chunks[:, 1] * len(names) // len(self.schema)
            Chunked.__init__(view, self.chunks[:, 0], share, view._no_rows())
            self._selections.setdefault(key, view)
        return self._selections[key]

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return *super().facts(start, stop), self.converter.fill


class TextFormat(abc.ABC):
    """How a format of text splits into blocks, and how a block becomes a table. Its repr is part of an index's name."""

    @abc.abstractmethod
    def split(self, file: File) -> tuple[Any, Iterator[Block]]:
        """What the start of a file says of the rest, as JSON can hold it, and the blocks with its rows."""

    @abc.abstractmethod
    def parse(self, block: Block, head: Any, schema: Any = None) -> Any:
        """A block as a table of `schema`, or else of the narrowest types that hold its values."""

    @abc.abstractmethod
    def lines(self, block: Block, head: Any) -> Sequence[int]:
        """The line that each row begins on."""

    def survey(self, table: Any, where: Where) -> Survey:
        """What `settle` needs to know of a block."""
        return Survey().add(table, where, sizes_matter=True)

    @abc.abstractmethod
    def clash(self, path: Path, one: ArrowType, other: ArrowType) -> ArrowType:
        """The type of a column that has one type in some blocks, and another in others."""

    @abc.abstractmethod
    def settle(self, kind: ArrowType, path: Path, survey: Survey) -> ArrowType:
        """A column's type, once every row has been seen."""


class _Found(NamedTuple):
    """What some rows of text have shown: their columns' types, their survey, and where the first of them lies."""

    types: dict[str, ArrowType]
    survey: Survey
    first: str | None


def _together(form: TextFormat, earlier: _Found, later: _Found) -> _Found:
    types, survey = dict(earlier.types), earlier.survey
    for some, lacking in (later, earlier), (earlier, later):  # a key that rows lack is null there
        if lacking.first:
            lacking.survey.nulls.update({(name,): lacking.first for name in some.types.keys() - lacking.types.keys()})
    for name, kind in later.types.items():
        types[name] = merged(types.get(name, kind), kind, (name,), form.clash)
    return _Found(types, survey.merge(later.survey), earlier.first or later.first)


def _lines(form: TextFormat, block: Block, head: Any, rows: int) -> Sequence[int]:
    """`form.lines`, which is slow, unless each line is a row."""
    if block.feeds() + (not block.data.endswith(b"\n")) == rows:
        return range(block.line, block.line + rows)
    lines = array.array("q", form.lines(block, head) or [block.line])
    return lines + lines[-1:] * (rows - len(lines))  # Arrow also ends a row of CSV at a CR alone


class _FirstPass:
    """The tables that opening has parsed, for as long as memory allows. Then a small file is parsed only once."""

    @per_process
    def _slots(self) -> dict[tuple[File, int], Slot]:
        return {}

    def keep(self, file: File, start: int, table: Any, size: int) -> None:
        self._slots.setdefault((file, start), Slot()).keep(table, size)

    def take(self, file: File, start: int, schema: Any) -> Any:
        """A block's columns, if they are here with the types of `schema`. Others may yet be wanted for a view."""
        if (slot := self._slots.get((file, start))) is None or (table := slot.value) is None:
            return None
        if len(schema) >= table.num_columns:
            slot.drop()
        return table.select(schema.names) if types_of(schema).items() <= types_of(table.schema).items() else None


def _scan(form: TextFormat, parsed: _FirstPass, file: File, scanning: Scanning) -> Index:
    head, blocks = form.split(file.begun())  # so a small file's header and rows share one request

    def look(block: Block) -> tuple[list[int], _Found]:
        block.check_text()
        table, lines = form.parse(block, head), functools.cache(lambda: _lines(form, block, head, len(table)))
        where: Where = lambda row: f"{file.name}, line {lines()[row]}"  # noqa: E731
        size = table.nbytes  # which is slow for many columns
        if table.num_rows:  # a block that held only the header starts where the next one does
            parsed.keep(file, block.start, table, size)
        scanning.advance(len(block.data))
        found = _Found(types_of(table.schema), form.survey(table, where), None)
        first = f"{file.name}, line {block.line + block.data[: -len(block.data.lstrip())].count(10)}"
        chunk = [table.num_rows, size, block.start, len(block.data), block.line]
        return chunk, found._replace(first=first if table.num_rows else None)

    chunks, found = [], _Found({}, Survey(), None)
    for chunk, more in scanning.threads.imap(look, blocks):
        chunks += [chunk] * (chunk[0] > 0)
        found = _together(form, found, more)
    facts = head, schema_to_text(pa.schema(found.types)), found.survey.to_json(), found.first
    return Index(np.array(chunks, np.int64).reshape(-1, 5), facts)


class TextTable(Table):
    """Files of text that are parsed once when opened, since a column's type must hold for every row."""

    def __init__(
        self, form: TextFormat, storage: Storage, listing: Listing, columns: Columns, fill: Any, index: PathLike | None
    ) -> None:
        files = [file.unpacked() for file in storage.data_files(listing)]
        self._parsed = _FirstPass()
        indexes = indexed(files, form, functools.partial(_scan, form, self._parsed), index, storage)
        found = _Found({}, Survey(), None)
        for _, schema, survey, first in (each.facts for each in indexes):
            types = types_of(schema_from_text(schema))
            found = _together(form, found, _Found(types, Survey.from_json(survey), first))
        if not found.types and not found.first:
            raise ValueError(f"{files[0].name} has no rows, so its columns are unknown. Pass files with rows.")
        names = chosen(columns, list(found.types), files[0].name)
        schema = pa.schema([(name, form.settle(found.types[name], (name,), found.survey)) for name in names])
        super().__init__(listing, files, [each.table for each in indexes], Converter(schema, found.survey, fill))
        self._form, self._heads, self._ranges = (
            form,
            [each.facts[0] for each in indexes],
            Ranges(files, 2**22, mapped=False),
        )

    @per_process
    def _line_numbers(self) -> dict[int, Slot]:
        """By chunk, since each bad row asks for its own."""
        return collections.defaultdict(Slot)

    def _block(self, chunk: int, hints: Hints) -> tuple[Block, Any]:
        file, (start, size, line) = int(self.file_of[chunk]), self.chunks[chunk, 2:].tolist()
        hints = hints._replace(block=0) if self.files[file].seekable else hints  # a block is read only once
        data = self._ranges.read(file, start, start + size, hints)
        return Block(self.files[file], start, line, data), self._heads[file]

    def decode(self, chunk: int, hints: Hints) -> Any:
        table = self._parsed.take(self.files[self.file_of.item(chunk)], self.chunks.item(chunk, 2), self.schema)
        return self._form.parse(*self._block(chunk, hints), self.schema) if table is None else table

    def origin(self, row: int) -> str:
        row = range(len(self))[row]
        chunk = int(self.chunk_starts.searchsorted(row, "right")) - 1
        if (lines := (slot := self._line_numbers[chunk]).value) is None:
            lines = _lines(self._form, *self._block(chunk, Hints(Threads(0))), self.chunks.item(chunk, 0))
            slot.keep(lines, sys.getsizeof(lines))
        return f"{self.files[self.file_of.item(chunk)].name}, line {lines[row - self.chunk_starts[chunk]]}"

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return *super().facts(start, stop), repr(self._form)
