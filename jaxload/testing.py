"""Assertions for your own tests. They need chex: install `jaxload[test]`."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxload._checks import optional
from jaxload._engine.batches import Batches
from jaxload._hints import Hints
from jaxload._order.keys import is_key
from jaxload._place.transfer import device_dtype, fits_device
from jaxload._source.batches import copy_ragged
from jaxload._source.data import as_reader
from jaxload._threads import Threads, parallel

__all__ = ["assert_every_row_once", "assert_resumes_exactly", "assert_valid_source"]

_chex = optional("chex", "test")


def assert_every_row_once(batches: Iterable[Any], data: Any, *, padded: bool = False) -> None:
    """Assert that `batches` hold each row of `data` exactly once. With `padded`, items are `(batch, mask)`.

    Examples:
        >>> jaxload.testing.assert_every_row_once(jaxload.epoch_iter(key, range(10), 4, epoch=0), range(10))
    """
    source = as_reader(data)
    everything = source[:]
    expected, found = Counter(_rows(everything)), Counter[Any]()
    for item in batches:
        batch, mask = item if padded else (item, None)
        _chex.assert_trees_all_equal_structs(batch, everything)
        batch = jax.tree.map(lambda leaf, like: np.asarray(leaf).reshape(-1, *like.shape[1:]), batch, everything)
        found.update(_rows(batch if mask is None else jax.tree.map(lambda x, real=mask: x[np.ravel(real)], batch)))
    if found != expected:
        raise AssertionError(
            f"Of {len(source)} rows, {(expected - found).total()} are missing, and the batches hold "
            f"{(found - expected).total()} that are repeated or not in the data."
        )


def assert_resumes_exactly(
    run: Callable[[Any], Batches | Iterable[Batches]], *, stops: Iterable[int] | None = None
) -> None:
    """Assert that a run, stopped after any step, goes on as if it had not been: by cursor, via JSON, and by count.

    `run(resume)` makes the run's `Batches`, or one for each epoch. `stops` limits the steps that are tried.

    Examples:
        >>> jaxload.testing.assert_resumes_exactly(
        ...     lambda resume: [jaxload.epoch_iter(key, range(10), 4, epoch=epoch, resume=resume) for epoch in range(2)]
        ... )
    """

    def walk(resume: Any) -> Iterator[tuple[Any, Any]]:
        made = run(resume)
        for batches in [made] if isinstance(made, Batches) else made:
            if not isinstance(batches, Batches):
                raise TypeError(f"run must return Batches, or one for each epoch; it gave a {type(batches).__name__}.")
            for item in batches:
                yield jax.tree.map(_frozen, item), batches.cursor

    unbroken = list(walk(0))
    if not unbroken:
        raise AssertionError("The run has no batches, so there is nothing to resume.")
    for stop in range(1, len(unbroken) + 1) if stops is None else stops:
        for resume in stop, json.loads(json.dumps(unbroken[stop - 1][1])) if stop else 0:
            rest = [item for item, _ in walk(resume)]
            if len(rest) != len(unbroken) - stop:
                raise AssertionError(f"resume={resume} gives {len(rest)} batches, not {len(unbroken) - stop}.")
            for step, (item, (expected, _)) in enumerate(zip(rest, unbroken[stop:]), stop):
                if item != expected:
                    raise AssertionError(f"With resume={resume}, step {step} differs from the unbroken run's.")


def assert_valid_source(source: Any) -> None:
    """Assert that a source gives the same leaves, and the same row for an id, however it is asked.

    A source that says that it is `thread_safe` is also read on several threads at once.

    Examples:
        >>> jaxload.testing.assert_valid_source(jaxload.from_rows([1, 2, 3]))
    """
    n = len(reader := as_reader(source))
    if not n:
        raise AssertionError("The source has no rows, so there is nothing to check.")
    ids = np.unique([(n - 1) * index // 31 for index in range(32)] + [min(1, n - 1)]).astype(np.int64)

    def read(places: slice) -> Any:
        try:
            return copy_ragged(reader.read(ids[places], Hints(Threads(0))))
        except Exception as error:
            raise AssertionError(f"Reading rows {ids[places].tolist()} failed: {error!r}") from error

    together = read(slice(None))
    asks = [slice(index, index + 1) for index in range(len(ids))] + [slice(0, None, 2), slice(None)]
    for how, batches in ("", map(read, asks)), (" on several threads", parallel(read, asks * 4, count=4)):
        for places, batch in zip(asks * 4, batches):
            expected = jax.tree.map(lambda leaf, places=places: leaf[places], together)
            _chex.assert_trees_all_equal_structs(batch, expected)
            _chex.assert_trees_all_equal_shapes_and_dtypes(batch, expected)
            if _rows(batch) != _rows(expected):
                raise AssertionError(f"Rows {ids[places].tolist()} change when they are read again{how}.")


def _rows(batch: Any) -> list[Any]:
    leaves = (
        leaf.astype(device_dtype(leaf.dtype)) if fits_device(leaf.dtype) else leaf for leaf in jax.tree.leaves(batch)
    )
    return list(zip(*([_frozen(row) for row in leaf] for leaf in leaves)))


def _frozen(value: Any) -> Any:
    """A hashable stand-in that is equal only for the same bits."""
    if isinstance(value, jax.Array) and is_key(value):
        return _frozen(jax.random.key_data(value))
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return _frozen(np.stack([shard.data for shard in value.addressable_shards]))
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        return repr(value)
    array = np.asarray(value)
    contents = repr([_frozen(row) for row in array.flat]) if array.dtype.kind in "OT" else array.tobytes()
    return repr((array.shape, array.dtype.name, contents))
