"""Documents laid end to end, and cut into rows."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxload._arrays import Tree, counts_within
from jaxload._checks import checked_int
from jaxload._hints import Hints
from jaxload._source.end_to_end import EndToEnd, Firsts
from jaxload._source.reader import Reader, Span, Token
from jaxload._source.source import Source
from jaxload._source.spec import LeafSpec
from jaxload._views.cutting import Cutter
from jaxload._views.documents import as_documents, flat_values, measured, numbering


class _Measured(Firsts):
    """A `Token` for each value, of documents that are not stored end to end."""

    def __init__(self, documents: Reader, leaves: dict[str, LeafSpec], length: int) -> None:
        super().__init__(documents, sizes := measured(documents, list(leaves)[:1])[:, 0])
        Reader.__init__(self, documents)
        self._leaves, self._cutter = leaves, Cutter(documents, dict.fromkeys(leaves, sizes), length)

    def runs(self, starts: np.ndarray, length: int, hints: Hints) -> Tree:
        low, high = self.documents_of(starts, starts + length)
        run = np.repeat(np.arange(len(starts)), high - low)
        ids = low[run] + counts_within(high - low)
        begins = np.maximum(starts[run], self.starts[ids])
        counts = dict.fromkeys(self._leaves, np.minimum(starts[run] + length, self.starts[ids + 1]) - begins)
        under = hints.scaled(len(self.sources[0]) / len(self))
        pieces = self._cutter.pieces(ids, begins - self.starts[ids], counts, under)
        firsts, tokens = super().runs(starts, length, hints), {}
        for name, leaf in self._leaves.items():
            values = flat_values(pieces[name], firsts.size, leaf, repr(name))
            tokens[name] = Token(values.reshape(*firsts.shape, *leaf._inner), firsts)
        return tokens


class ConcatSplit(Reader):
    """Row i holds the `length` tokens from token `i * (length - overlap)` on."""

    def __init__(self, documents: Tree, length: int, overlap: int) -> None:
        source, leaves = as_documents(documents, "concat_split")
        tokens = source.end_to_end()
        super().__init__(_Measured(source, leaves, length) if tokens is None else tokens)
        self.returns_views, self.text_order, self._documents = False, None, source
        self._length, self._stride, self._tokens = length, length - overlap, len(self.sources[0])
        spec = {name: LeafSpec((length, *leaf._inner), leaf.dtype) for name, leaf in leaves.items()}
        spec |= dict.fromkeys(["positions", "segment_ids"], LeafSpec((length,), np.dtype(np.int32)))
        self.spec = dict(sorted(spec.items()))  # type: ignore[assignment]

    def __len__(self) -> int:
        return max(1, -(-(self._tokens - self._length) // self._stride) + 1) if self._tokens else 0

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        starts, hints = rows * self._stride, hints.scaled(self._stride)
        short = starts + self._length > self._tokens
        if len(rows) and not short.any():
            return self._rows(starts, self._length, hints)
        batch = {name: np.zeros((len(rows), *leaf.shape), leaf.dtype) for name, leaf in self.spec.items()}
        for mine, length in (~short, self._length), (short, self._tokens - (len(self) - 1) * self._stride):
            for name, values in self._rows(starts[mine], length, hints).items() if mine.any() else ():
                batch[name][mine, :length] = values
        return batch

    def _rows(self, starts: np.ndarray, length: int, hints: Hints) -> dict[str, np.ndarray]:
        tokens = self.sources[0].runs(starts, length, hints)
        firsts, *others = (token.first for token in tokens.values())
        for other in others:
            if other is not firsts and (other != firsts).any():
                where = self.origin(int(starts[(other != firsts).any(axis=1).argmax()]) // self._stride)
                raise ValueError(
                    f"The leaves of a document differ in length, at {where}. Give every leaf one value for each token."
                )
        firsts[:, 0] = True
        begins = np.flatnonzero(firsts)
        batch, sizes = {name: token.value for name, token in tokens.items()}, np.diff(begins, append=firsts.size)
        batch["segment_ids"], batch["positions"] = numbering(begins // length, sizes, len(starts), length)
        return batch

    def inputs(self, start: int, stop: int) -> Iterable[Span]:
        last = min(self._tokens, (stop - 1) * self._stride + self._length)
        return list(_documents_under(Span(self.sources[0], start * self._stride, last))) if start < stop else []

    def check(self, start: int, stop: int, hints: Hints) -> None:
        self._documents.check(0, len(self._documents), hints)

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return self._length, self._stride, start, stop


def _documents_under(tokens: Span) -> Iterator[Span]:
    spans = tokens.reader.inputs(tokens.start, tokens.stop)
    if isinstance(tokens.reader, EndToEnd | Firsts):
        yield from spans
    else:
        for span in spans:
            yield from _documents_under(span)


def concat_split(documents: Tree, length: int, *, overlap: int = 0) -> Source:
    """Lay documents end to end and cut rows of `length`, with `"segment_ids"` and `"positions"` as `pack` gives them.

    Each row begins with the last `overlap` tokens of the one before. The last row is padded with zeros. Over a cache
    this holds no plan in memory; other documents are measured once.

    Examples:
        >>> rows = jaxload.concat_split(jaxload.from_rows([[1, 2, 3], [4, 5, 6]], ragged=True), 4, overlap=1)[:]
        >>> rows["tokens"].tolist(), rows["segment_ids"].tolist()
        ([[1, 2, 3, 4], [4, 5, 6, 0]], [[1, 1, 1, 2], [1, 1, 1, 0]])
    """
    length, overlap = checked_int("concat_split's length", length, 1), checked_int("concat_split's overlap", overlap)
    if overlap >= length:
        raise ValueError(f"overlap must be less than length, but they are {overlap} and {length}.")
    return ConcatSplit(documents, length, overlap)
