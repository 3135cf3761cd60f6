"""The arguments `columns=` and `fill=`."""

from collections.abc import Mapping, Sequence
from typing import Any

type Columns = str | Sequence[str] | None


def listed(columns: Columns) -> tuple[str, ...] | None:
    return None if columns is None else (columns,) if isinstance(columns, str) else tuple(dict.fromkeys(columns))


def chosen(columns: Columns, available: Sequence[str], name: str) -> list[str]:
    """The names that a `columns=` argument stands for."""
    names, known = list(available if columns is None else listed(columns) or ()), set(available)
    if missing := [column for column in names if column not in known]:
        raise ValueError(f"{name} has no column {missing[0]!r}. Choose columns among {available!s:.1000}.")
    if not names:
        raise ValueError(f"No columns are left to read from {name}, which has {available!s:.1000}.")
    return names


def checked_fill(fill: Mapping[str, Any] | None, names: Sequence[str]) -> dict[str, Any]:
    if fill is not None and not isinstance(fill, Mapping):
        raise TypeError(f"fill must map column names to values, as in {{'label': -1}}, not {fill!r:.80}.")
    known = set(names)
    for name, value in (fill or {}).items():
        if name not in known or value is None:
            raise ValueError(f"fill has {name!r}: {value!r}. Give it values for columns among {names!s:.1000}.")
    return dict(fill or {})
