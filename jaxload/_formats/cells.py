"""Giving a column of text cells the type that all of them have."""

from typing import Any

import numpy as np

from jaxload._formats.arrow_types import EXACT_IN_FLOAT32, ArrowType, pa, pc
from jaxload._formats.survey import Where
from jaxload._formats.values import infer, to_arrow

_NULLS = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N"]
_INTEGER = r"^[-+]?\d+$"
_DRESSED = r"^[-+−(]?[$€£¥]?\s?[-−]?\d[\d.,' \x{a0}\x{202f}]*\s?[%$€£]?[-)]?$"  # as spreadsheets show numbers
_SURELY_DRESSED = (
    r"^[-−]?\d+,\d+$|\d,\d{3}\.\d|\d\.\d{3},\d|\d,\d{3},\d|\d['\x{a0}\x{202f}]\d{3}|[%$€£¥−]|^\(.*\)$|\d-$"
)


def typed(cells: Any, kind: ArrowType | None, decimal: str, name: str, where: Where) -> Any:
    """`cells` as `kind`, or else as the narrowest of null, integer, float, bool and text that holds them all."""
    if kind == pa.string():
        return cells
    if kind == pa.null():
        return pa.nulls(len(cells))
    numbers = pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".") if decimal == "," else cells
    if (result := _numbers(numbers, kind)) is not None:
        return result
    sample = [cell.strip() for cell in numbers[:20].to_pylist()]
    if kind is None and any(
        cell not in _NULLS and cell.lower() not in ("true", "false", "inf", "-inf") and not any(map(str.isdigit, cell))
        for cell in sample
    ):
        return cells  # plainly text, which spares the slower looks below
    trimmed = pc.ascii_trim_whitespace(numbers)
    present = pc.if_else(pc.is_in(trimmed, pa.array(_NULLS)), None, trimmed)
    if present.null_count == len(present):
        return pa.nulls(len(present), kind or pa.null())
    if (result := _numbers(present, kind)) is not None:
        return result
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
        return to_arrow(exact, kind or infer(exact))
    return None


def _has_leading_zero(cells: Any) -> bool:
    """As `00123` and `0x1F` have: codes, which a number would not give back."""
    _, bounds, data = cells.buffers()
    starts = np.frombuffer(bounds, np.int32)[cells.offset :][: len(cells) + 1]
    memory = np.frombuffer(data or b"", np.uint8)
    firsts, seconds = (memory.take(starts[:-1] + skip, mode="clip") for skip in (0, 1)) if len(memory) else (0, 0)
    return bool(
        ((firsts == ord("0")) & (seconds != ord(".")) & (seconds | 32 != ord("e")) & (np.diff(starts) > 1)).any()
    )
