"""Ragged rows seen as one long run of values."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree, counts_within, offsets
from jaxload._hints import Hints
from jaxload._source.data import Data
from jaxload._source.reader import Reader, Span, Token
from jaxload._source.spec import LeafSpec


class EndToEnd(Data):
    """A `Token` for each value. `firsts` says which begin a document, and its `inputs` are those documents."""

    def __init__(self, values: Reader, firsts: Reader) -> None:
        super().__init__(jax.tree.structure(Token(0, 0)), [values, firsts])

    def inputs(self, start: int, stop: int) -> Iterable[Span]:
        return self.sources[1].inputs(start, stop)


class Firsts(Reader):
    """For each value of documents with these `lengths`, whether it is the first of its own."""

    spec = LeafSpec((), np.dtype(bool))  # type: ignore[assignment]

    def __init__(self, documents: Reader, lengths: np.ndarray) -> None:
        self.sources, self.starts = [documents], offsets(lengths)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        return self.runs(rows, 1, hints)[:, 0]

    def runs(self, starts: np.ndarray, length: int, hints: Hints) -> Tree:
        low, high = self.starts.searchsorted(starts), self.starts.searchsorted(starts + length)
        run, firsts = np.repeat(np.arange(len(starts)), high - low), np.zeros((len(starts), length), bool)
        firsts[run, self.starts[low[run] + counts_within(high - low)] - starts[run]] = True
        return firsts

    def documents_of(self, starts: Any, stops: Any) -> tuple[Any, Any]:
        """The documents that hold the values from each of `starts` to its stop, as a start and a stop."""
        return self.starts.searchsorted(starts, "right") - 1, self.starts.searchsorted(stops)

    def inputs(self, start: int, stop: int) -> Iterable[Span]:
        return [Span(self.sources[0], *map(int, self.documents_of(start, stop)))]
