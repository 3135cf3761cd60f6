"""Reading pieces of documents, for `pack` and `concat_split`."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxload._arrays import Tree, groups, objects
from jaxload._hints import Hints
from jaxload._source.reader import Reader

type Read = Callable[[np.ndarray, Hints], Tree]

_LONG = 4  # rows that a document fills, from which it matters how often it is read
_HELD = 2**22  # tokens of long documents at a time


class Cutter:
    """Cuts documents, whose leaves have these `sizes`, into pieces of up to `length` tokens.

    A long document has many pieces. Where its tokens lie in a file, only the piece is read. Otherwise it is read once
    for all its pieces in a call.
    """

    def __init__(self, documents: Reader, sizes: Mapping[str, np.ndarray], length: int) -> None:
        self._documents, self._sizes, self._length = documents, sizes, length
        distinct = {id(each): each for each in sizes.values()}  # leaves often share one array, which needs no copy
        self._longest = functools.reduce(np.maximum, distinct.values())
        self._stored = self._stored_values() if self._longest.max(initial=0) > _LONG * length else {}

    def _stored_values(self) -> dict[str, Any]:
        """For every leaf, or for none. The first leaf's sizes were measured, and the others' may only be presumed."""
        found: dict[str, Any] = {}
        for name, sizes in self._sizes.items():
            column: Any = self._documents.column(name)
            if (stored := column.stored_values()) is None or (found and not np.array_equal(column.lengths(), sizes)):
                return {}
            found[name] = stored
        return found

    def pieces(
        self, ids: np.ndarray, starts: np.ndarray, counts: Mapping[str, np.ndarray], hints: Hints
    ) -> dict[str, list[Any]]:
        """For each leaf, `counts[name][i]` tokens from token `starts[i]` of document `ids[i]`."""
        if not (long := self._longest[ids] > _LONG * self._length).any():
            return self._cut(self._documents.read, ids, starts, counts, hints)
        found = {name: np.empty(len(ids), object) for name in counts}

        def cut(read: Read, some: np.ndarray, then: Callable[[Any], Any]) -> None:
            mine = {name: each[some] for name, each in counts.items()}
            for name, pieces in self._cut(read, ids[some], starts[some], mine, hints).items():
                found[name][some] = objects(list(map(then, pieces)))

        cut(self._documents.read, ~long, lambda piece: piece)
        full = long & bool(self._stored)
        for name, (_, begins) in self._stored.items():
            full &= (counts[name] == self._length) & (begins[ids] >= 0)
        for name, (tokens, begins) in self._stored.items() if full.any() else ():
            under = hints.scaled(len(tokens) / len(begins))
            found[name][full] = objects(tokens.runs(begins[ids[full]] + starts[full], self._length, under).value)
        left = np.flatnonzero(long & ~full)
        left = left[ids[left].argsort()]
        held = np.cumsum(self._longest[ids[left]] * (np.diff(ids[left], prepend=-1) > 0))
        for _, places in groups(held // _HELD):
            cut(self._documents.read_each_once, left[places], copy.copy)  # a view would hold its whole document
        return {name: pieces.tolist() for name, pieces in found.items()}

    def _cut(
        self, read: Read, ids: np.ndarray, starts: np.ndarray, counts: Mapping[str, np.ndarray], hints: Hints
    ) -> dict[str, list[Any]]:
        batch, cut = read(ids, hints) if len(ids) else dict.fromkeys(counts, ()), {}
        for name, wanted in counts.items():
            cut[name], sizes = (pieces := list(batch[name])), self._sizes[name][ids]
            if (found := list(map(len, pieces))) != sizes.tolist():
                odd = np.flatnonzero(found != sizes)[0]
                raise ValueError(
                    f"Document {ids[odd]} has {sizes[odd]} tokens, but its {name!r} has {found[odd]} values "
                    f"({self._documents.origin(ids[odd])}). Give every leaf one value for each token."
                )
            partial = np.flatnonzero(wanted < sizes)
            for index, start, count in zip(partial.tolist(), starts[partial].tolist(), wanted[partial].tolist()):
                pieces[index] = pieces[index][start : start + count]
        return cut
