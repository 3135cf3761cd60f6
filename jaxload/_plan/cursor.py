"""Where a run stands, in a form that can be stored."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxload._checks import whole
from jaxload._order.keys import Key


class Cursor(NamedTuple):
    """Where a run goes on: an epoch, the rows delivered in it, and a fingerprint of the key and order.

    Examples:
        >>> batches = jaxload.epoch_iter(key, range(10), 4, epoch=0)
        >>> _ = next(batches)
        >>> batches.cursor[:2]
        (0, 4)
        >>> len(jaxload.epoch_iter(key, range(10), 4, epoch=0, resume=batches.cursor))
        2
    """

    epoch: int = 0
    rows: int = 0
    fingerprint: int = 0  # 0 fits any run


def checksum(*facts: Any) -> int:
    """A positive int32 that depends on the `repr` of `facts`, which must be plain Python values."""
    return zlib.crc32(repr(facts).encode()) % (2**31 - 1) + 1


def fingerprint(key: Key | None, signature: Any) -> int:
    return checksum(key and key.data.tolist(), signature)


def parse_resume(resume: Any, fingerprint_at: Callable[[int, int], int]) -> int | Cursor:
    """A count of steps, or a cursor that is known to belong to this run."""
    if isinstance(resume, Mapping) and set(resume) == set(Cursor._fields):
        resume = [resume[field] for field in Cursor._fields]
    if isinstance(resume, Mapping | list | tuple) and (isinstance(resume, Mapping) or len(resume) != 3):
        raise TypeError(f"resume must be a count of steps, or a Cursor's three fields {Cursor._fields}; not {resume}.")
    if not isinstance(resume, list | tuple) and getattr(resume, "shape", ()) != (3,):
        return whole("resume, unless it is a Cursor,", resume)
    cursor = Cursor(*(whole(f"A cursor's {field}", value) for field, value in zip(Cursor._fields, resume)))
    if cursor.fingerprint and cursor.fingerprint != fingerprint_at(cursor.epoch, cursor.rows):
        raise ValueError(
            f"{cursor} comes from a run with another key, data length or order. "
            "Resume with the settings that made it, or leave resume out to start again."
        )
    return cursor
