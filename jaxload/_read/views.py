"""Lazy views: sources made of other data."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree, groups, offsets, row_ids
from jaxload._buffers import empty
from jaxload._checks import whole
from jaxload._read.data import Data
from jaxload._read.foreign import flat_batch
from jaxload._read.source import NO_ROWS, Source, own


class Mapped(Source):
    """`fn` must work row by row and return fresh arrays."""

    def __init__(self, source: Source, fn: Callable[[Tree], Tree]) -> None:
        self.source, self.fn, self.bulk = source, fn, source.bulk

    def __len__(self) -> int:
        return len(self.source)

    def take(self, rows: np.ndarray) -> Tree:
        return self.fn(self.source.take(rows))

    def runs(self, starts: np.ndarray, length: int) -> Tree:
        return self.fn(self.source.runs(starts, length))


class Picked(Source):
    """Row i is row `pick(i)` of `source`."""

    def __init__(self, source: Source, length: int, pick: Callable[[np.ndarray], np.ndarray]) -> None:
        self.source, self.length, self.pick, self.bulk = source, length, pick, source.bulk

    def __len__(self) -> int:
        return self.length

    def take(self, rows: np.ndarray) -> Tree:
        return self.source.take(self.pick(rows))

    def lengths(self) -> np.ndarray | None:
        lengths = self.source.lengths()
        return None if lengths is None else lengths[self.pick(np.arange(self.length))]


class Computed(Source):
    def __init__(self, length: int, take: Callable[[np.ndarray], Tree], bulk: bool) -> None:
        self.length, self.compute, self.bulk = length, take, bulk

    def __len__(self) -> int:
        return self.length

    def take(self, rows: np.ndarray) -> Tree:
        return self.compute(rows)


class Concat(Source):
    def __init__(self, parts: Sequence[Source], names: Sequence[str]) -> None:
        self.parts, self.names = parts, names
        self.starts = offsets([len(part) for part in parts])
        self.bulk = all(part.bulk for part in parts)
        # The first part seen: its name, structure and empty leaves. In a dict, so that one thread alone sets it.
        self._first: dict[None, tuple[str, Any, list[np.ndarray]]] = {}
        known = [(index, part.take(NO_ROWS)) for index, part in enumerate(parts) if part.bulk]
        if known:
            # Parts may differ in width, as uint16 and uint32 do. The whole has the widest.
            columns = zip(*(self._leaves(index, tree, promote=True) for index, tree in known))
            name, structure, _ = self._first[None]
            self._first[None] = name, structure, [np.concatenate(column) for column in columns]

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, rows: np.ndarray) -> Tree:
        pieces = [
            (places, self._leaves(index, self.parts[index].take(rows[places] - self.starts[index])))
            for index, places in groups(self._part_of(rows))
        ]
        return self._merge(pieces, (len(rows),))

    def runs(self, starts: np.ndarray, length: int) -> Tree:
        part, pieces = self._part_of(starts), []
        for index, places in groups(np.where(starts + length <= self.starts[part + 1], part, -1)):
            if index < 0 or not self.bulk:  # over a join
                tree = super().runs(starts[places], length)
            else:
                tree = self.parts[index].runs(starts[places] - self.starts[index], length)
            pieces.append((places, jax.tree.leaves(tree)))
        return self._merge(pieces, (len(starts), length))

    def lengths(self) -> np.ndarray | None:
        known = [lengths for part in self.parts if (lengths := part.lengths()) is not None]
        return np.concatenate(known) if len(known) == len(self.parts) else None

    def _part_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def _merge(self, pieces: list[tuple[Any, list[np.ndarray]]], shape: tuple[int, ...]) -> Tree:
        _, structure, templates = self._first[None]
        if len(pieces) == 1:
            return structure.unflatten([x.astype(like.dtype, copy=False) for x, like in zip(pieces[0][1], templates)])
        merged = [empty(shape + like.shape[1:], like.dtype) for like in templates]
        for places, leaves in pieces:
            for result, leaf in zip(merged, leaves):
                result[places] = leaf
        return structure.unflatten(merged)

    def _leaves(self, index: int, tree: Tree, promote: bool = False) -> list[np.ndarray]:
        leaves, structure = jax.tree.flatten(tree)
        if self.bulk and not promote:
            return leaves
        name, expected, templates = self._first.setdefault(
            None, (self.names[index], structure, [leaf[:0].copy() for leaf in leaves])
        )
        if structure != expected or not all(_fits(leaf, like, promote) for leaf, like in zip(leaves, templates)):
            raise ValueError(
                f"Parts must have the same leaves, but {name} has rows of {_describe(expected.unflatten(templates))} "
                f"and {self.names[index]} of {_describe(tree)}. Make them alike with map_batches."
            )
        return leaves


def _fits(leaf: np.ndarray, like: np.ndarray, promote: bool) -> bool:
    if leaf.shape[1:] != like.shape[1:] or leaf.dtype.kind.replace("u", "i") != like.dtype.kind.replace("u", "i"):
        return False
    return np.can_cast(leaf.dtype, like.dtype) or (promote and np.result_type(leaf, like).kind in leaf.dtype.kind + "i")


def _describe(tree: Tree) -> Any:
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape[1:])}", tree)


def joined(parts: Sequence[Source], names: Sequence[str]) -> Source:
    return parts[0] if len(parts) == 1 else Concat(parts, names)


def concat(datas: Sequence[Tree]) -> Source:
    """View several datasets, one after another, as one.

    Examples:
        >>> jaxload.concat([range(2), range(10, 12)])[:]
        array([ 0,  1, 10, 11])
    """
    if not isinstance(datas, list | tuple) or not datas:
        raise TypeError(f"concat takes a non-empty list of datasets, not {datas!r:.80}.")
    return joined([Data(data) for data in datas], [f"part {index}" for index in range(len(datas))])


def map_batches(data: Tree, fn: Callable[[Tree], Tree]) -> Source:
    """View `data` through `fn`, which takes and returns a pytree of NumPy arrays and must treat each row on its own.

    Examples:
        >>> jaxload.map_batches(range(4), lambda x: {"square": x * x})[[3, 1]]
        {'square': array([9, 1])}
    """
    if not callable(fn):
        raise TypeError(f"map_batches(data, fn) needs a function as fn, not {fn!r:.80}.")
    source = Data(data)

    def take(rows: np.ndarray) -> Tree:
        leaves, structure = flat_batch(fn(own(source.take(rows))), len(rows), "map_batches' function")
        return structure.unflatten(map(np.array, leaves))  # the function may keep what it returns

    return Computed(len(source), take, bulk=False)


def subset(data: Tree, rows: Any) -> Source:
    """View the given rows of `data`: an array of ids, a range or a slice.

    Examples:
        >>> jaxload.subset(range(10, 20), [5, 0])[:]
        array([15, 10])
    """
    source = Data(data)
    span = range(len(source))[rows] if isinstance(rows, slice) else rows
    if isinstance(span, range):
        row_ids("subset's rows", [*span[:1], *span[-1:]], len(source))
        return Picked(source, len(span), lambda ids: ids * span.step + span.start)
    ids = row_ids("subset's rows", rows, len(source)).copy()
    if ids.ndim != 1:
        raise ValueError(f"subset's rows must be a flat array of ids, not of shape {ids.shape}.")
    return Picked(source, len(ids), ids.take)


def windows(data: Tree, length: int, stride: int | None = None) -> Source:
    """View each run of `length` rows as one row. Runs start `stride` apart, `length` by default; a short end is left.

    Examples:
        >>> jaxload.windows(range(7), 3, stride=2)[:]
        array([[0, 1, 2],
               [2, 3, 4],
               [4, 5, 6]])
    """
    source, length = Data(data), whole("windows' length", length, 1)
    step = length if stride is None else whole("windows' stride", stride, 1)
    if 0 < len(source) < length:
        raise ValueError(f"{len(source)} rows hold no window of {length}. Pass a shorter length.")
    count = max(0, (len(source) - length) // step + 1)
    return Computed(count, lambda rows: source.runs(rows * step, length), source.bulk)
