"""Showing the progress of slow preparation."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

_BAR_SECONDS = 0.5
_LOG_SECONDS = 30.0


@contextmanager
def progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Give a function, safe on any thread, that adds to the work done. Quick work shows nothing.

    Terminals and notebooks get a bar on standard error, and logs a line now and then.
    """
    stream, lock = sys.stderr, threading.Lock()
    redraws = stream is not None and (stream.isatty() or type(stream).__module__.startswith("ipykernel"))
    pause, start = _BAR_SECONDS if redraws else _LOG_SECONDS, monotonic()
    due, done, width = start + pause, 0.0, 0

    def advance(amount: float) -> None:
        nonlocal due, done, width
        with lock:
            done += amount
            if stream is not None and (now := monotonic()) >= due:
                share = min(1.0, done / max(1, total))
                line = f"jaxload: {label} [{'#' * int(30 * share):30}] {share:4.0%} after {now - start:.0f} s"
                print(f"\r{line}" if redraws else f"{line}\n", end="", file=stream, flush=True)
                due, width = now + pause, len(line)

    try:
        yield advance
    finally:
        if width and redraws:
            print(f"\r{'':{width}}\r", end="", file=stream, flush=True)
