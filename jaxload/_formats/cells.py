"""Giving a column of text cells the type that all of them have."""

import collections
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxload._formats.arrow_types import EXACT_IN_FLOAT32, ArrowType, pa, pc
from jaxload._formats.survey import Where
from jaxload._formats.values import infer, to_arrow

_NULLS = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "\\N"]
_WORDS = {"true", "false", "inf", "infinity", "nan"}  # values that have no digit
_INTEGER = r"^[-+]?\d+$"
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?|nan", re.IGNORECASE)
_JOINED_CELLS = 2**17
_DRESSED = r"^[-+−(]?[$€£¥]?\s?[-−]?\d[\d.,' \x{a0}\x{202f}]*\s?[%$€£]?[-)]?$"  # as spreadsheets show numbers
_SURELY_DRESSED = (
    r"^[-−]?\d+,\d+$|\d,\d{3}\.\d|\d\.\d{3},\d|\d,\d{3},\d|\d['\x{a0}\x{202f}]\d{3}|[%$€£¥−]|^\(.*\)$|\d-$"
)


def all_typed(columns: Mapping[str, Any], kinds: Mapping[str, ArrowType], decimal: str, where: Where) -> dict[str, Any]:
    """Each column, `typed` as its kind in `kinds`, if it has one.

    A wide table's columns are short, and the calls would take longer than the cells. So those that seem alike are
    first tried end to end.
    """
    found = dict[str, Any]()
    for expected, run in _runs(columns, kinds, decimal):
        try:
            values = typed(pa.concat_arrays([columns[name] for name in run]), kinds.get(run[0]), decimal, "", str)
        except ValueError:  # the column's own turn will tell
            continue
        if values.type == expected:
            rows = len(values) // len(run)
            pieces = {name: values.slice(place * rows, rows) for place, name in enumerate(run)}
            found |= {name: own for name, own in pieces.items() if own.null_count < rows}
    return {
        name: found[name] if name in found else typed(cells, kinds.get(name), decimal, name, where)
        for name, cells in columns.items()
    }


def _runs(
    columns: Mapping[str, Any], kinds: Mapping[str, ArrowType], decimal: str
) -> Iterator[tuple[ArrowType, tuple[str, ...]]]:
    """Short columns that are all known, or all guessed, to have one type other than text; and that type."""
    rows = len(next(iter(columns.values()), ()))
    if not 0 < 2 * rows <= _JOINED_CELLS:
        return
    alike = collections.defaultdict[tuple[ArrowType, bool], list[str]](list)
    for name, cells in columns.items():
        expected = kinds[name] if name in kinds else _least_number(cells, decimal)
        if expected is not None and expected != pa.string():
            alike[expected, name in kinds].append(name)
    for (expected, _), names in alike.items():
        for run in itertools.batched(names, _JOINED_CELLS // rows):
            yield expected, run


def _least_number(cells: Any, decimal: str) -> ArrowType | None:
    """The narrowest type that could hold `cells`, if they begin as numbers do."""
    if (first := cells[0].as_py().strip()) not in _NULLS and not _NUMBER.fullmatch(first):
        return None
    return pa.float64() if decimal in first or decimal.encode() in _bytes(cells)[0].tobytes() else pa.int64()


def typed(cells: Any, kind: ArrowType | None, decimal: str, name: str, where: Where) -> Any:
    """`cells` as `kind`, or else as the narrowest of null, integer, float, bool and text that holds them all."""
    if kind == pa.string():
        return cells
    if kind == pa.null():
        return pa.nulls(len(cells))
    numbers = pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".") if decimal == "," else cells
    if (result := _numbers(_empty_as_null(numbers), kind)) is not None and result.null_count < len(result):
        return result
    sample = [cell.strip() for cell in numbers[:20].to_pylist()]
    if kind is None and any(
        cell not in _NULLS and cell.lower().lstrip("+-") not in _WORDS and not any(map(str.isdigit, cell))
        for cell in sample
    ):
        return cells  # plainly text, which spares the slower looks below
    trimmed = pc.ascii_trim_whitespace(numbers)
    present = pc.if_else(pc.is_in(trimmed, pa.array(_NULLS)), None, trimmed)
    if present.null_count == len(present):
        return pa.nulls(len(present), kind or pa.null())
    if (result := _numbers(present, kind)) is not None:
        return result
    present = pc.if_else(pc.is_in(present, pa.array(["NaN", "nan"])), None, present)
    if pc.all(pc.is_in((lower := pc.ascii_lower(present)).drop_null(), pa.array(["true", "false"]))).as_py():
        return pc.equal(lower, "true")
    if (
        _all_match(present, _DRESSED)
        and (row := pc.index(pc.match_substring_regex(cells, _SURELY_DRESSED), True).as_py()) >= 0
    ):
        raise ValueError(
            f"Column {name!r} has {cells[row].as_py()!r} at {where(row)}, which may be a number in some format. For "
            f'decimal commas, pass decimal=",". To keep the cells as they are, pass text=[{name!r}].'
        )
    return cells


def _all_match(cells: Any, pattern: str) -> bool:
    return (
        pc.all(pc.match_substring_regex(cells[:20], pattern), min_count=0).as_py()
        and pc.all(pc.match_substring_regex(cells, pattern)).as_py()
    )


def _numbers(cells: Any, kind: ArrowType | None) -> Any:
    """None unless every cell is a number, or null."""
    if not len(cells) or kind == pa.bool_() or _has_leading_zero(cells):
        return None
    for attempt in [pa.int64(), pa.float64()] if kind in (None, pa.int64()) else [pa.float64()]:
        try:
            cells[:20].cast(attempt)  # a cast that fails takes long to make its errors
            values = cells.cast(attempt)
        except pa.ArrowInvalid:
            continue
        if attempt == pa.int64() or kind == pa.float64():
            return values
        if kind in (None, pa.int64()) and not (np.abs(values.to_numpy(False)) > EXACT_IN_FLOAT32).any():
            return values.cast(pa.int64()) if _all_match(cells, _INTEGER) else values  # Arrow takes +1 for a float
        whole = pc.match_substring_regex(cells, _INTEGER)
        if kind is None and not pc.any(pc.and_(whole, pc.greater(pc.abs(values), EXACT_IN_FLOAT32))).as_py():
            return values
        exact = [
            int(cell) if flag else value for cell, flag, value in zip(*(x.to_pylist() for x in (cells, whole, values)))
        ]
        if kind is None and pc.all(whole).as_py():
            return None  # too long for int64, or led by a plus: a name, such as a card's or a telephone's number
        return to_arrow([value if value == value else None for value in exact], kind or infer(exact))
    return None


def _bytes(cells: Any) -> tuple[np.ndarray, np.ndarray]:
    """The cells' bytes end to end, and their bounds there."""
    _, bounds, data = cells.buffers()
    bounds = np.frombuffer(bounds, np.int32)[cells.offset :][: len(cells) + 1]
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0] if bounds[0] else bounds


def _empty_as_null(cells: Any) -> Any:
    """The commonest kind of null, with no copy of the text."""
    memory, bounds = _bytes(cells)
    if (filled := bounds[1:] > bounds[:-1]).all():
        return cells
    valid = np.packbits(filled, bitorder="little")
    return pa.StringArray.from_buffers(len(cells), *map(pa.py_buffer, (bounds, memory, valid)))


def _has_leading_zero(cells: Any) -> bool:
    """As `00123` and `0x1F` have: codes, which a number would not give back."""
    memory, bounds = _bytes(cells)
    if len(memory) < 2:
        return False
    starts = bounds[:-1].astype(np.intp)
    firsts, seconds = memory.take(starts, mode="clip"), memory[1:].take(starts, mode="clip")
    return bool(
        ((firsts == ord("0")) & (seconds != ord(".")) & (seconds | 32 != ord("e")) & (np.diff(bounds) > 1)).any()
    )
