"""The type of a CSV column whose blocks differ, so that it does not matter where the rows were cut."""

from typing import Any

from jaxload._formats.arrow_types import ArrowType, pa, pc, python_type
from jaxload._formats.cells import (
    INTEGER,
    all_match,
    has_leading_zero,
    is_plainly_text,
    present,
    with_points,
    without_nan,
)
from jaxload._formats.survey import Where

_DRESSED = r"[-+−(]?[$€£¥]?\s?[-−]?\d[\d.,' \x{a0}\x{202f}]*\s?[%$€£]?[-)]?"  # as spreadsheets show numbers
_LIKE_A_NUMBER = rf"(?i)^({_DRESSED}|[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity))$"
_SURELY_DRESSED = (
    r"^[-−]?\d+,\d+$|\d,\d{3}\.\d|\d\.\d{3},\d|\d,\d{3},\d|\d['\x{a0}\x{202f}]\d{3}|[%$€£¥−]|^\(.*\)$|\d-$"
)


def signs_of(column: Any, decimal: str, where: Where) -> dict[str, str]:
    """What one block of a typed column holds. The signs that an error may cite come with their place."""
    kind = column.type
    if kind == pa.string():
        return _signs_of_text(column, decimal, where)
    if kind == pa.float64() and _only_nan(column[:20]) and _only_nan(column):
        return {"nan": where(0)}
    return {} if kind == pa.null() else {"bool" if kind == pa.bool_() else "int" if kind == pa.int64() else "float": ""}


def _only_nan(values: Any) -> bool:
    return pc.all(pc.is_nan(values), min_count=0).as_py()


def _signs_of_text(cells: Any, decimal: str, where: Where) -> dict[str, str]:
    if is_plainly_text(cells):
        return {"words": ""}
    values = without_nan(present(with_points(cells, decimal)))
    if not all_match(values, _LIKE_A_NUMBER):
        return {"words": ""}
    if (row := pc.index(pc.match_substring_regex(values, _SURELY_DRESSED), True).as_py()) >= 0:
        return {"dressed": f"{cells[row].as_py()!r} at {where(row)}"}
    return {"long" if all_match(values, INTEGER) and not has_leading_zero(values) else "codes": ""}


def mixed_type(name: str, signs: dict[str, str]) -> ArrowType:
    """For a column with no one type for the values of all its blocks."""
    if signs.keys() == {"bool", "nan"}:
        return pa.bool_()
    if "dressed" in signs and not signs.keys() & {"words", "bool"}:
        raise ValueError(
            f"Column {name!r} has {signs['dressed']}, which may be a number in some format. For "
            f'decimal commas, pass decimal=",". To keep the cells as they are, pass text=[{name!r}].'
        )
    numbers = signs.keys() <= {"long", "int", "float", "nan"} and signs.keys() & {"float", "nan"}
    return python_type() if numbers else pa.string()
