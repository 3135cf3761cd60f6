"""A dataset that gives one row at a time."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree
from jaxload._hints import Hints
from jaxload._source.batches import row_spec
from jaxload._source.computed import Code, Computed, known_spec, slices, turn

_LARGE_ROW = 2**18  # values


class Rows(Computed):
    """`dataset[i]` for each row."""

    remedy = "For sizes that differ, pass ragged=True."
    takes_turns = True

    def __init__(self, dataset: Any, ragged: bool) -> None:
        super().__init__()
        self._dataset, self._length, self._ragged = dataset, len(dataset), ragged
        self._by_position = getattr(dataset, "iloc", dataset)
        self._plain = type(dataset) in (list, tuple, range, np.ndarray)  # these run no code, and reuse no result

    def __len__(self) -> int:
        return self._length

    def _row(self, row: int) -> Any:
        try:
            return self._by_position[row]
        except Exception as error:
            error.add_note(f"Raised by row {row} of the {type(self._dataset).__name__}.")
            raise

    def describe(self, rows: np.ndarray, hints: Hints) -> Tree:
        with turn(hints):
            return row_spec(self._row(rows.item(0)), self._ragged, f"Row {rows.item(0)}")

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        columns, dataset, ids = self.columns(rows, hints), self._dataset, rows.tolist()
        if self._plain:
            columns.put_rows(0, [dataset[row] for row in ids])
        elif batched := getattr(dataset, "__getitems__", None):
            for part in slices(len(ids), hints.batch):
                with turn(hints):
                    if len(found := batched(ids[part])) != len(ids[part]):
                        raise ValueError(f"__getitems__ was asked for {len(ids[part])} rows, and gave {len(found)}.")
                    columns.put_rows(part.start, found)
        elif hints.exclusive:
            with turn(hints):
                for index, row in enumerate(ids):
                    columns.put_row(index, self._row(row))
        else:
            hints.threads.map(lambda index: columns.put_row(index, self._row(ids[index])), range(len(ids)))
        return columns.batch

    def examples(self, rows: np.ndarray, hints: Hints) -> Callable[[int], Tree]:
        leaves = jax.tree.leaves(known_spec(self))
        if self._plain or not any(leaf.ragged or math.prod(leaf.shape) > _LARGE_ROW for leaf in leaves):
            return super().examples(rows, hints)
        return lambda index: jax.tree.map(lambda leaf: leaf[0], self.read(rows[index : index + 1], hints))

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        if self._plain:
            return self._dataset[start:stop], self._ragged
        return Code(self._dataset, opaque=True), start, stop, self._ragged
