"""Reading a source from start to end, outside any iterator."""

from collections.abc import Callable, Iterator

import numpy as np

from jaxload._arrays import Tree
from jaxload._hints import Hints
from jaxload._progress import progress
from jaxload._source.batches import CALL_ROWS, rows_at_once
from jaxload._source.reader import Reader


def sweep[T](label: str, source: Reader, fn: Callable[[np.ndarray, Tree], T]) -> Iterator[T]:
    """`fn(rows, batch)` for block after block, on threads, with a progress bar."""
    n, threads, step = len(source), source.threads(), 16
    hints = Hints(threads, batch=CALL_ROWS, sweep=object())

    def blocks() -> Iterator[np.ndarray]:
        start = 0
        while start < n:
            yield (rows := np.arange(start, min(start + step, n)))
            start += len(rows)

    def work(rows: np.ndarray) -> T:
        nonlocal step
        step = min(16 * len(rows), rows_at_once(batch := source.read(rows, hints), source.computes))
        result = fn(rows, batch)
        advance(len(rows))
        return result

    with progress(label, n) as advance:
        yield from threads.ahead(work, blocks(), lambda: threads.count + 1)
