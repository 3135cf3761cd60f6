"""Documents packed into rows of one length."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxload._arrays import Tree, counts_within
from jaxload._checks import whole
from jaxload._plan.packing import pack_lengths
from jaxload._progress import progress
from jaxload._read.data import Data
from jaxload._read.foreign import as_ragged
from jaxload._read.source import Source
from jaxload._threads import CORES, ahead

_ADDED = ("segment_ids", "positions")


class Packed(Source):
    def __init__(self, documents: Source, length: int, split: bool) -> None:
        self._documents, self._length, self.bulk = documents, length, documents.bulk
        known = documents.lengths()
        self._sizes = self._measure() if known is None else known
        if not split and self._sizes.max(initial=0) > length:
            raise ValueError(
                f"Document {self._sizes.argmax()} has {self._sizes.max()} tokens, and a row holds {length}. "
                "Pass split=True to cut long documents into pieces, or a larger length."
            )
        pieces = -(-self._sizes // length)
        document, start = np.repeat(np.arange(len(pieces)), pieces), counts_within(pieces) * length
        order, self._bounds = pack_lengths(np.minimum(self._sizes[document] - start, length), length)
        self._document, self._start = document[order], start[order]
        first = self._leaves(self._document[:1]) if len(order) else {"tokens": [np.zeros(0, np.int32)]}
        self._like = {name: as_ragged(rows)[0][:0].copy() for name, rows in first.items()}

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def _leaves(self, ids: np.ndarray) -> dict[str, Any]:
        batch = self._documents.take(ids)
        leaves = dict(batch) if isinstance(batch, Mapping) else {"tokens": batch}
        for name, leaf in leaves.items():
            if name in _ADDED:
                raise ValueError(f"pack adds {name!r} itself. Rename or remove that leaf of the documents.")
            if not isinstance(leaf, np.ndarray) or not isinstance(leaf[0], np.ndarray | list):
                raise TypeError(
                    f"pack needs one leaf or a dict of them, with an array for each document, but {name!r} is "
                    f"{leaf!r:.80}. For a list of documents, pass jaxload.from_rows(documents, ragged=True)."
                )
        return leaves

    def _measure(self) -> np.ndarray:
        def measure(start: int) -> np.ndarray:
            leaf = next(iter(self._leaves(np.arange(start, min(start + step, n))).values()))
            return np.fromiter(map(len, leaf), np.int64, len(leaf))

        n, step, sizes = len(self._documents), 2**14 if self.bulk else 2**10, [np.zeros(0, np.int64)]
        with progress("Measuring", n) as advance:
            for found in ahead(measure, range(0, n, step), min(CORES, 4), 4):
                sizes.append(found)
                advance(step)
        return np.concatenate(sizes)

    def take(self, rows: np.ndarray) -> Tree:
        counts = self._bounds[rows + 1] - self._bounds[rows]
        segments = counts_within(counts)
        pieces = np.repeat(self._bounds[rows], counts) + segments
        ids, starts = self._document[pieces], self._start[pieces]
        whole_sizes = self._sizes[ids]
        sizes = np.minimum(whole_sizes - starts, self._length)
        used = np.bincount(np.repeat(np.arange(len(rows)), counts), sizes, len(rows))
        filled = np.arange(self._length) < used[:, None]

        values = {"segment_ids": np.repeat((segments + 1).astype(np.int32), sizes)}
        values["positions"] = counts_within(sizes).astype(np.int32)
        leaves = self._leaves(ids) if len(ids) else dict.fromkeys(self._like, ())
        for name, leaf in leaves.items():
            documents = list(leaf)
            if (found := list(map(len, documents))) != whole_sizes.tolist():
                odd = np.flatnonzero(found != whole_sizes)[0]
                raise ValueError(
                    f"Document {ids[odd]} has {whole_sizes[odd]} tokens, but its {name!r} has {found[odd]} values. "
                    "Give every leaf one value for each token."
                )
            for index in np.flatnonzero(sizes < whole_sizes).tolist():
                documents[index] = documents[index][starts[index] : starts[index] + sizes[index]]
            values[name] = np.concatenate([self._like[name], *documents])
        packed = {name: np.zeros(filled.shape + flat.shape[1:], flat.dtype) for name, flat in values.items()}
        for name, flat in values.items():
            packed[name][filled] = flat
        return packed


def pack(documents: Tree, length: int, *, split: bool = False) -> Source:
    """Pack documents into zero-padded rows of `length`, adding `"segment_ids"` (from 1) and `"positions"`.

    `documents` is a dict of ragged leaves, all packed alike, or one leaf, which becomes `"tokens"`. A document longer
    than a row is an error; with `split=True` it is cut into pieces.

    Examples:
        >>> row = jaxload.pack(jaxload.from_rows([[1, 2, 3], [4, 5]], ragged=True), 6)[0]
        >>> row["tokens"].tolist(), row["segment_ids"].tolist(), row["positions"].tolist()
        ([1, 2, 3, 4, 5, 0], [1, 1, 1, 2, 2, 0], [0, 1, 2, 0, 1, 0])
    """
    return Packed(Data(documents), whole("pack's length", length, 1), split)
