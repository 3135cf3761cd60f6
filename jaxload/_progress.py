"""A progress bar for slow preparation."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 0.5


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Give a function that adds to the work done. It draws only on a terminal, and only once the work is slow."""
    due, done, drawn = time.monotonic() + _QUIET_SECONDS, 0, False

    def advance(amount: int) -> None:
        nonlocal due, done, drawn
        done += amount
        if time.monotonic() >= due and sys.stderr is not None and sys.stderr.isatty():
            share = min(1.0, done / max(1, total))
            print(f"\r{label} [{'#' * int(30 * share):30}] {share:4.0%}", end="", file=sys.stderr, flush=True)
            due, drawn = time.monotonic() + 0.1, True

    try:
        yield advance
    finally:
        if drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
