"""Documents packed into rows of one length."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree, counts_within
from jaxload._checks import checked_int
from jaxload._hints import Hints
from jaxload._order.keys import Key
from jaxload._plan.packing import pack_sizes
from jaxload._source.reader import Reader, Span
from jaxload._source.source import Source
from jaxload._source.spec import LeafSpec
from jaxload._views.cutting import Cutter
from jaxload._views.documents import as_documents, checked_filling, flat_values, laid_out, measured, numbering


class Packed(Reader):
    """Each row holds some pieces of documents.

    A track is a length, and the leaves that share their segment ids: all of them, or for pairs each on its own.
    """

    def __init__(self, documents: Tree, length: Any, split: bool, truncate: bool, pad: Any, key: Key | None) -> None:
        source, self._leaves = as_documents(documents, "pack")
        super().__init__(source)
        self.returns_views, self.text_order = False, None
        if not isinstance(length, Mapping):
            self._tracks = [("", checked_int("pack's length", length, 1), list(self._leaves))]
        elif length.keys() != self._leaves.keys() or split:
            raise ValueError(
                f"For pairs, pack needs a length for each of {list(self._leaves)} and no split, not {length}."
            )
        else:
            self._tracks = [
                (f"{name}_", checked_int("pack's length", length[name], 1), [name]) for name in self._leaves
            ]
        if unknown := set(pad or ()) - self._leaves.keys():
            raise ValueError(f"pad names {unknown.pop()!r}, which is not among the leaves, {list(self._leaves)}.")
        self._fillings = {n: checked_filling((pad or {}).get(n, 0), leaf, repr(n)) for n, leaf in self._leaves.items()}
        self.spec = self._row_spec()  # type: ignore[assignment]
        self._room = np.array([length for _, length, _ in self._tracks])
        self._sizes = sizes = measured(source, [names[0] for _, _, names in self._tracks])
        if not (split or truncate) and (sizes > self._room).any():
            document, track = np.unravel_index((sizes - self._room).argmax(), sizes.shape)
            raise ValueError(
                f"Document {document} has {sizes[document, track]} tokens, and a row holds {self._room[track]} "
                f"({source.origin(int(document))}). Pass split=True to cut long documents into pieces, truncate=True "
                "to drop their ends, or a larger length."
            )
        pieces: Any = -(-sizes[:, 0] // self._room[0]) if split else sizes.any(axis=1).astype(np.int64)
        document, start = np.repeat(np.arange(len(pieces)), pieces), counts_within(pieces) * self._room[0]
        order, self._bounds = pack_sizes(np.minimum(sizes[document] - start[:, None], self._room), self._room, key)
        self._document, self._start = document[order], start[order]
        self._cutter = Cutter(source, self._by_leaf(sizes.T), int(self._room[0]))

    def _by_leaf(self, by_track: np.ndarray) -> dict[str, np.ndarray]:
        return {name: own for (_, _, names), own in zip(self._tracks, by_track) for name in names}

    def _row_spec(self) -> dict[str, LeafSpec]:
        spec: dict[str, LeafSpec] = {}
        for prefix, length, names in self._tracks:
            spec |= {name: LeafSpec((length, *self._leaves[name]._inner), self._leaves[name].dtype) for name in names}
            for added in f"{prefix}segment_ids", f"{prefix}positions":
                if added in self._leaves:
                    raise ValueError(f"pack adds {added!r} itself. Rename or remove that leaf of the documents.")
                spec[added] = LeafSpec((length,), np.dtype(np.int32))
        return dict(sorted(spec.items()))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def _under(self, hints: Hints) -> Hints:
        """The documents of neighbouring rows lie anywhere."""
        return hints.scaled(len(self._document) / max(1, len(self)))._replace(block=None)

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        counts = self._bounds[rows + 1] - self._bounds[rows]
        pieces = np.repeat(self._bounds[rows], counts) + counts_within(counts)
        ids, starts, row_of = self._document[pieces], self._start[pieces], np.repeat(np.arange(len(rows)), counts)
        by_track = np.minimum(self._sizes[ids] - starts[:, None], self._room).T
        cut, packed = self._cutter.pieces(ids, starts, self._by_leaf(by_track), self._under(hints)), {}
        for (prefix, length, names), sizes in zip(self._tracks, by_track):
            used = np.bincount(row_of, sizes, len(rows)).astype(np.int64)
            packed[f"{prefix}segment_ids"], packed[f"{prefix}positions"] = numbering(row_of, sizes, len(rows), length)
            for name in names:
                values = flat_values(cut[name], sizes.sum(), self._leaves[name], repr(name))
                packed[name] = laid_out(values, used, length, self._fillings[name])
        return packed

    def inputs(self, start: int, stop: int) -> Iterable[Span]:
        if stop - start > 1:
            return [Span(self.sources[0], 0, len(self.sources[0]))]
        return [
            Span(self.sources[0], id_, id_ + 1)
            for id_ in self._document[self._bounds[start] : self._bounds[stop]].tolist()
        ]

    def check(self, start: int, stop: int, hints: Hints) -> None:
        super().check(start, stop, self._under(hints)._replace(reach=1.0))

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        pieces = slice(self._bounds[start], self._bounds[stop])
        return (
            self._tracks,
            repr(self._fillings),
            np.diff(self._bounds[start : stop + 1]),
            self._document[pieces],
            self._start[pieces],
        )


def pack(
    documents: Tree,
    length: int | Mapping[str, int],
    *,
    split: bool = False,
    truncate: bool = False,
    pad: Mapping[str, Any] | None = None,
    key: jax.Array | None = None,
) -> Source:
    """Pack documents into padded rows of `length`, adding `"segment_ids"` (from 1) and `"positions"`.

    Args:
        documents: A dict of ragged leaves, or one leaf, which becomes `"tokens"`.
        length: The length of a row, for leaves that are packed alike. For pairs, a dict with each leaf's length; each
            leaf then gets its own `NAME_segment_ids` and `NAME_positions`.
        split: Cut a document that is longer than a row into pieces. Without this or `truncate`, it is an error.
        truncate: Keep only the start of such a document.
        pad: What to pad some leaves with in place of 0, as in `{"labels": -100}`.
        key: Scrambles the rows, which are otherwise stored by length, and gives documents other companions.

    Examples:
        >>> row = jaxload.pack(jaxload.from_rows([[1, 2, 3], [4, 5]], ragged=True), 6)[0]
        >>> row["tokens"].tolist(), row["segment_ids"].tolist(), row["positions"].tolist()
        ([1, 2, 3, 4, 5, 0], [1, 1, 1, 2, 2, 0], [0, 1, 2, 0, 1, 0])
    """
    if split and truncate:
        raise ValueError("A long document is either split or truncated. Pass only one of them.")
    return Packed(documents, length, split, truncate, pad, None if key is None else Key.of(key))
