"""What holds for a column over a whole table, which no single chunk can show."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxload._formats.arrow_types import ArrowType, Path, is_list, pa, pc, plain, rounds_as_float

Where = Callable[[int], str]  # describes a row of a chunk, for errors


class Survey:
    """Findings for each path into the columns.

    Attributes:
        widths: Two of the lengths that its lists have, or their only one.
        nulls: Where it is first null.
        large: The paths with an integer that a 32-bit float would round.
        signs: For each column of CSV, the kinds of cell that it holds.
    """

    def __init__(self) -> None:
        self.widths: dict[Path, set[int]] = {}
        self.nulls: dict[Path, str] = {}
        self.large: set[Path] = set()
        self.signs: dict[str, dict[str, str]] = {}

    def add(self, table: Any, where: Where, sizes_matter: bool = False) -> Self:
        for name, column in zip(table.column_names, table.columns):
            start = 0
            for chunk in column.chunks:
                self._visit(chunk, (name,), lambda row, start=start: where(start + row), sizes_matter)  # type: ignore
                start += len(chunk)
        return self

    def _visit(self, array: Any, path: Path, where: Where, sizes_matter: bool) -> None:
        array = plain(array)
        if array.null_count and path not in self.nulls:
            self.nulls[path] = where(pc.index(array.is_null(), True).as_py())
        if pa.types.is_struct(array.type):
            for field, child in zip(array.type, array.flatten()):
                self._visit(child, (*path, field.name), where, sizes_matter)
        elif is_list(array.type) and len(array) > array.null_count:
            lengths = pc.list_value_length(array)
            self.add_widths(path, pc.min_max(lengths).as_py().values())
            ends = lambda: np.cumsum(lengths.fill_null(0).to_numpy())  # noqa: E731
            self._visit(
                array.flatten(), (*path, None), lambda i: where(int(ends().searchsorted(i, "right"))), sizes_matter
            )
        elif sizes_matter and pa.types.is_integer(array.type) and rounds_as_float(array):
            self.large.add(path)

    def add_widths(self, path: Path, widths: Any) -> None:
        known = {*self.widths.get(path, ()), *widths}
        self.widths[path] = {min(known), max(known)}

    def merge(self, later: "Survey") -> Self:
        for path, widths in later.widths.items():
            self.add_widths(path, widths)
        self.nulls = later.nulls | self.nulls
        self.large |= later.large
        self.signs |= {name: signs | self.signs.get(name, {}) for name, signs in later.signs.items()}
        return self

    def width(self, path: Path, kind: ArrowType) -> int | None:
        widths = self.widths.get(path) or ({kind.list_size} if pa.types.is_fixed_size_list(kind) else set())
        return next(iter(widths)) if len(widths) == 1 else None

    def is_like(self, other: "Survey") -> bool:
        """Whether both have nulls at the same paths, and lists of one length at the same paths."""
        mine, theirs = ({path: len(widths) for path, widths in each.widths.items()} for each in (self, other))
        return mine == theirs and self.nulls.keys() == other.nulls.keys()

    def to_json(self) -> Any:
        widths = [[path, sorted(widths)] for path, widths in self.widths.items()]
        return widths, [*self.nulls.items()], [*self.large], self.signs

    @classmethod
    def from_json(cls, facts: Any) -> Self:
        survey = cls()
        survey.widths = {tuple(path): set(widths) for path, widths in facts[0]}
        survey.nulls = {tuple(path): where for path, where in facts[1]}
        survey.large, survey.signs = set(map(tuple, facts[2])), facts[3]
        return survey
