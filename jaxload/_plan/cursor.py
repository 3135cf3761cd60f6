"""Where a run stands, in a form that can be stored."""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxload._checks import checked_int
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


def parse_resume(resume: Any) -> int | Cursor:
    """A count of steps, or a cursor."""
    if type(resume) is int:
        return checked_int("resume", resume)
    if isinstance(resume, Mapping) and set(resume) == set(Cursor._fields):
        resume = [resume[field] for field in Cursor._fields]
    if isinstance(resume, Mapping | list | tuple) and (isinstance(resume, Mapping) or len(resume) != 3):
        raise TypeError(f"resume must be a count of steps, or a Cursor's three fields {Cursor._fields}; not {resume}.")
    if not isinstance(resume, list | tuple) and getattr(resume, "shape", ()) != (3,):
        return checked_int("resume, unless it is a Cursor,", resume)
    return Cursor(*(checked_int(f"A cursor's {field}", value) for field, value in zip(Cursor._fields, resume)))
