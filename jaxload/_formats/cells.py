"""Giving a column of text cells the type that all of them have."""

import collections
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxload._formats.arrow_types import EXACT_IN_FLOAT32, ArrowType, pa, pc, python_type
from jaxload._formats.values import infer, to_arrow

_NULLS = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "\\N"]
_NAN = r"(?i)^[-+]?nan(\(\w*\))?$"
_VALUE = re.compile(rf"{_NAN}|\d|^[-+]?(true|false|inf|infinity)$")  # may be a number or a bool
INTEGER = r"^[-+]?\d+$"
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?|nan", re.IGNORECASE)
_JOINED_CELLS = 2**17


def all_typed(columns: Mapping[str, Any], kinds: Mapping[str, ArrowType], decimal: str) -> dict[str, Any]:
    """Each column, `typed` as its kind in `kinds`, if it has one.

    A wide table's columns are short, and the calls would take longer than the cells. So those that seem alike are
    first tried end to end.
    """
    found = dict[str, Any]()
    for expected, run in _runs(columns, kinds, decimal):
        values = typed(pa.concat_arrays([columns[name] for name in run]), kinds.get(run[0]), decimal)
        if values.type == expected:
            rows = len(values) // len(run)
            pieces = {name: values.slice(place * rows, rows) for place, name in enumerate(run)}
            found |= {name: own for name, own in pieces.items() if own.null_count < rows}
    return {
        name: found[name] if name in found else typed(cells, kinds.get(name), decimal)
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


def typed(cells: Any, kind: ArrowType | None, decimal: str) -> Any:
    """`cells` as `kind`, or else as the narrowest of null, integer, float, bool and text that holds them all."""
    if kind == pa.string():
        return cells
    if kind == pa.null():
        return pa.nulls(len(cells))
    numbers = with_points(cells, decimal)
    if (result := _numbers(_empty_as_null(numbers), kind)) is not None and result.null_count < len(result):
        return result
    if kind is None and is_plainly_text(cells):
        return cells
    values = present(numbers)
    if values.null_count == len(values):
        return pa.nulls(len(values), kind or pa.null())
    if (result := _numbers(values, kind)) is not None:
        return result
    lower = pc.ascii_lower(without_nan(values))
    if pc.all(pc.is_in(lower.drop_null(), pa.array(["true", "false"])), min_count=0).as_py():
        return pc.equal(lower, "true")
    return cells


def with_points(cells: Any, decimal: str) -> Any:
    return pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".") if decimal == "," else cells


def is_plainly_text(cells: Any) -> bool:
    """Whether the first cells show it, which spares slower looks at all of them."""
    sample = [cell.strip() for cell in cells[:20].to_pylist() if cell]
    return any(cell not in _NULLS and not _VALUE.search(cell) for cell in sample)


def present(cells: Any) -> Any:
    """Trimmed, and null where they mean that there is no value."""
    trimmed = pc.ascii_trim_whitespace(cells)
    return pc.if_else(pc.is_in(trimmed, pa.array(_NULLS)), None, trimmed)


def without_nan(cells: Any) -> Any:
    return pc.if_else(pc.match_substring_regex(cells, _NAN), None, cells)


def all_match(cells: Any, pattern: str) -> bool:
    return (
        pc.all(pc.match_substring_regex(cells[:20], pattern), min_count=0).as_py()
        and pc.all(pc.match_substring_regex(cells, pattern)).as_py()
    )


def _numbers(cells: Any, kind: ArrowType | None) -> Any:
    """None unless every cell is a number, or null."""
    if not len(cells) or kind == pa.bool_() or has_leading_zero(cells):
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
            return values.cast(pa.int64()) if all_match(cells, INTEGER) else values  # Arrow takes +1 for a float
        whole = pc.match_substring_regex(cells, INTEGER)
        if kind is None and not pc.any(pc.and_(whole, pc.greater(pc.abs(values), EXACT_IN_FLOAT32))).as_py():
            return values
        texts = cells.to_pylist()
        exact = [
            int(cell) if flag else value for cell, flag, value in zip(texts, whole.to_pylist(), values.to_pylist())
        ]
        if kind is None and any(map(_is_long, texts, exact)):
            if pc.all(whole).as_py():
                return None  # names, such as the numbers of cards and telephones
            kind = python_type()
        return to_arrow([value if value == value else None for value in exact], kind or infer(exact))
    return None


def _is_long(cell: str, value: Any) -> bool:
    """Whether an integer is too long for int64, or large and led by a plus."""
    return isinstance(value, int) and not -(2**63) <= value <= (EXACT_IN_FLOAT32 if cell[0] == "+" else 2**63 - 1)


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


def has_leading_zero(cells: Any) -> bool:
    """As `00123` and `0x1F` have: codes, which a number would not give back."""
    memory, bounds = _bytes(cells)
    if len(memory) < 2:
        return False
    starts = bounds[:-1].astype(np.intp)
    firsts, seconds = memory.take(starts, mode="clip"), memory[1:].take(starts, mode="clip")
    return bool(
        ((firsts == ord("0")) & (seconds != ord(".")) & (seconds | 32 != ord("e")) & (np.diff(bounds) > 1)).any()
    )
