"""Sources one after another."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree, groups_as_met, locate, objects, offsets, overlaps
from jaxload._buffers import empty
from jaxload._hints import Hints
from jaxload._source.computed import known_spec
from jaxload._source.reader import Reader, Span
from jaxload._source.rearranged import Rearranged
from jaxload._source.spec import OBJECTS, LeafSpec, Misfit, column_spec, conform, exactly, family, is_text, ragged_spec
from jaxload._threads import Threads

_DEEPEST = 100


class Concat(Rearranged):
    """Parts with the same leaves. Each leaf gets a type that holds every part's. `names` are for messages.

    If `lenient`, arrays whose first axis differs between parts become ragged, and are not refused.

    Attributes:
        depth: How many levels of joins could be undone without changing a row.
    """

    def __init__(self, parts: Sequence[Reader], names: Sequence[str] | None, lenient: bool = False) -> None:
        super().__init__(*parts)
        self._names, self._lenient, self.starts = names, lenient, offsets(list(map(len, parts)))
        self._common({index: part.spec for index, part in enumerate(parts) if len(part) and not part.computes})
        self.depth: int = 0 if lenient else 1 + max([part.depth for part in parts if type(part) is Concat], default=0)

    def __len__(self) -> int:
        return int(self.starts[-1])

    @functools.cached_property
    def _specs(self) -> tuple[Tree, set[int]]:
        """The common spec, or None if no part can say; and the parts that have just that one."""
        known = {i: spec for i, part in enumerate(self.sources) if len(part) and (spec := known_spec(part)) is not None}
        common = self._common(known)
        return common, {index for index, spec in known.items() if spec == common}

    @functools.cached_property
    def spec(self) -> Tree:
        return self.sources[0].spec if self._specs[0] is None else self._specs[0]

    def _common(self, specs: dict[int, Tree]) -> Tree:
        common, first = next(iter(specs.values()), None), next(iter(specs), 0)
        for index, spec in specs.items():
            if spec != common:
                try:
                    common = jax.tree.map(lambda one, other: _promoted(one, other, self._lenient), common, spec)
                except (ValueError, AttributeError):
                    raise self._misfit(first, specs[first], index, spec) from None
        return common

    def _name(self, part: int) -> str:
        return self._names[part] if self._names else f"part {part}"

    def _misfit(self, part: int, spec: Tree, other_part: int, other: Any) -> ValueError:
        return ValueError(
            f"Parts must have the same leaves, but {self._name(part)} has rows of {spec} and "
            f"{self._name(other_part)} of {other}. Make them alike with map_batches."
        )

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        parts, within = locate(self.starts, rows)
        wanted = groups_as_met(parts, within)  # a mix may meet its sets in the same order in every batch
        return self._merged(
            wanted, lambda part, places: self.sources[part].read(within[places], hints), (len(rows),), hints
        )

    def runs(self, starts: np.ndarray, length: int, hints: Hints) -> Tree:
        parts, within = locate(self.starts, starts)
        inside = (starts + length <= self.starts[parts + 1]) & np.isin(parts, list(self._specs[1]))

        def read(part: int, places: Any) -> Tree:
            if part < 0:  # over a join, or in need of another type
                return Reader.runs(self, starts[places], length, hints)
            return self.sources[part].runs(within[places], length, hints)

        return self._merged(groups_as_met(np.where(inside, parts, -1), within), read, (len(starts), length), hints)

    def _merged(
        self, wanted: list[tuple[int, Any]], read: Callable[[int, Any], Tree], shape: tuple[int, ...], hints: Hints
    ) -> Tree:
        spec, alike = self._specs
        trees = hints.threads.map(lambda item: read(*item), wanted, slow=self.remote)
        if spec is None:  # the parts' first rows are out of reach, so a batch can only be held to itself
            found = {part: jax.tree.map(column_spec, tree) for (part, _), tree in zip(wanted, trees)}
            spec = self._common(dict(sorted(found.items()))) if found and len(shape) == 1 else self.spec
        if len(wanted) == 1 and wanted[0][0] in alike:
            return trees[0]
        leaves, structure = jax.tree.flatten(spec)
        merged = [np.empty(shape, object) if leaf.ragged else empty(shape + leaf.shape, leaf.dtype) for leaf in leaves]
        for (part, places), tree in zip(wanted, trees):
            try:
                columns = structure.flatten_up_to(tree)
                for result, column in zip(
                    merged, columns if part in alike or part < 0 else map(_fitted, columns, leaves)
                ):
                    result[places] = column
            except ValueError as error:
                raise self._misfit(min(alike, default=0), spec, part, f"values of which one {error}") from None
        return structure.unflatten(merged)

    def examples(self, rows: np.ndarray, hints: Hints) -> Callable[[int], Tree]:
        parts, within = locate(self.starts, rows)
        if not self.computes or not set(parts.tolist()) <= self._specs[1]:
            return super().examples(rows, hints)
        wanted, ranks = groups_as_met(parts, within), np.empty(len(rows), int)
        made = hints.threads.map(lambda x: self.sources[x[0]].examples(within[x[1]], hints), wanted, slow=self.remote)
        for _, places in wanted:
            ranks[places] = np.arange(len(within[places]))
        of_part = {part: example for (part, _), example in zip(wanted, made)}
        return lambda index: of_part[parts.item(index)](ranks.item(index))

    def lengths(self) -> np.ndarray | None:
        known = [lengths for part in self.sources if (lengths := part.lengths()) is not None]
        return np.concatenate(known) if len(known) == len(self.sources) else None

    def end_to_end(self) -> Reader | None:
        parts = [values for part in self.sources if (values := part.end_to_end()) is not None]
        return Concat(parts, self._names) if len(parts) == len(self.sources) else None

    def stored_values(self) -> tuple[Reader, np.ndarray] | None:
        parts = {index: stored for index, part in enumerate(self.sources) if (stored := part.stored_values())}
        if not parts:
            return None
        tokens, begins = Concat([values for values, _ in parts.values()], None), np.full(len(self), -1)
        for (index, (_, own)), first in zip(parts.items(), tokens.starts):
            begins[self.starts[index] : self.starts[index + 1]] = np.where(own < 0, -1, own + first)
        return tokens, begins

    def over(self, sources: Sequence[Reader]) -> Reader:
        return Concat(sources, self._names, self._lenient)

    def inputs(self, start: int, stop: int) -> Iterable[Span]:
        return [Span(self.sources[part], *span) for part, *span in overlaps(self.starts, start, stop)]

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return [] if self.computes else [self.spec]

    def origin(self, row: int) -> str:
        ((part, within, _),) = overlaps(self.starts, row := range(len(self))[row], row + 1)
        if self.sources[part].has_files or not self._names:
            return self.sources[part].origin(within) if self.sources[part].has_files else f"row {row}"
        return f"{self._names[part]}, {self.sources[part].origin(within)}"


def joined(parts: Sequence[Reader], names: Sequence[str] | None, lenient: bool = False) -> Reader:
    return parts[0] if len(parts) == 1 else Concat(parts, names, lenient)


def learn_parts(source: Reader, threads: Threads) -> None:
    """Have `threads` find the specs of all joined parts that must read a row for it. `Concat` would do so in turn."""
    parts = [part for each in source.walk() if isinstance(each, Concat) for part in each.sources]
    unknown = [part for part in parts if part.computes and len(part) and not isinstance(part, Concat)]
    threads.map(known_spec, list(dict.fromkeys(unknown)))


def shallow(reader: Reader) -> list[Reader]:
    """A loop that appends to a dataset nests joins. This gives their parts, before they exhaust Python's stack."""
    return _unnested(reader) if type(reader) is Concat and reader.depth >= _DEEPEST else [reader]


def _unnested(reader: Reader) -> list[Reader]:
    nested = type(reader) is Concat and reader.depth
    return [each for part in reader.sources for each in _unnested(part)] if nested else [reader]


def _promoted(one: LeafSpec, other: LeafSpec, lenient: bool) -> LeafSpec:
    """Parts may differ in width, as uint16 and uint32 do, and some may have lists of one length where others vary."""
    if one == other or (other.ragged and other.dtype is None and one.shape):
        return one if one == other or one.ragged else ragged_spec(one.dtype, one.shape[1:])
    if one.ragged and one.dtype is None:
        return _promoted(other, one, lenient) if other.shape else _promoted(OBJECTS, other, lenient)
    if (one == OBJECTS and (other.ragged or lenient)) or (other == OBJECTS and (one.ragged or lenient)):
        return OBJECTS
    both = np.dtype(object) if is_text(one.dtype) and one.dtype.kind != other.dtype.kind else None
    if family(one.dtype) == family(other.dtype) and len(one.shape) == len(other.shape):
        dtype = jax.numpy.promote_types(one.dtype, other.dtype) if "V" in one.dtype.kind + other.dtype.kind else both
        dtype = np.result_type(one.dtype, other.dtype) if dtype is None else dtype
        dtype = dtype if family(dtype) == family(one.dtype) else np.dtype(np.int64)  # uint64 beside a signed type
        if one.ragged or other.ragged or (lenient and one.shape[1:] == other.shape[1:] and one.shape != other.shape):
            return ragged_spec(dtype, one._inner if one.ragged else other._inner if other.ragged else one.shape[1:])
        if one.shape == other.shape:
            return LeafSpec(one.shape, dtype)
    raise ValueError


def _fitted(column: np.ndarray, leaf: LeafSpec) -> np.ndarray:
    if leaf.ragged:
        return objects([conform(row, leaf) for row in column])
    if leaf == OBJECTS:
        return column if column.dtype == object and column.ndim == 1 else objects(column.tolist())
    if column.shape[1:] != leaf.shape or (fitted := exactly(column, leaf.dtype)) is None:
        raise Misfit(f"does not fit {leaf.dtype}")
    return fitted
