"""Groups of rows in, items for the user out."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxload._arrays import Array, Tree, leaf_name
from jaxload._buffers import PREFETCH_BYTES
from jaxload._place.routes import STACK, Context, Route, Stay, Upload, is_on_host, route
from jaxload._place.shardings import Targets, cut, for_each_leaf
from jaxload._place.transfer import default_device, put
from jaxload._place.transforms import Transforms, compiled
from jaxload._plan.layout import Layout
from jaxload._plan.requests import Request
from jaxload._source.batches import size_in_bytes

_AT_ONCE = 32  # items to finish; more would leave the processor's cache before their turn
_NO_MASK, _NO_KEYS = np.zeros(0, bool), np.zeros((0, 2), np.uint32)


class _Routing(NamedTuple):
    """How batches of one kind are placed. The padding mask and the examples' keys are placed just like data.

    Attributes:
        structure: Of an item or, before transforms, of `(batch, mask, keys)`.
        resident: For each leaf of the batch, the bytes of its batches if it is a `jax.Array`, else None.
        finish: The compiled transforms, if any, and their `constants`.
        in_turn: Whether an item takes device work, which must keep its place among the consumer's own.
        deferred: The bytes of a batch that take no memory until it arrives, less those of their row ids.
        at_once: How many items should arrive together.
    """

    routes: list[Route]
    structure: Any
    resident: list[int | None]
    finish: Any
    constants: Any
    in_turn: bool
    deferred: int
    at_once: int


class InFlight(NamedTuple):
    """Some batches on their way. Each has `rows` rows in all, and `bytes` that this process read."""

    routing: _Routing
    sent: list[Any]  # for each route
    steps: Array
    rows: int
    bytes: int


class Placer:
    """Places the batches of one call.

    `resident` is a pytree prefix of a batch, with a `jax.Array` where the batch has only row ids for it, else None.
    """

    def __init__(
        self,
        targets: Targets,
        resident: Tree,
        transforms: Transforms | None = None,
        masked: bool = False,
        keyed: bool = False,
        lanes: int = 1,
        blanks: bool = False,
        unhurried: Callable[[int], bool] = lambda _: False,
    ) -> None:
        self._targets, self._resident, self._transforms = targets, resident, transforms
        self._masked, self._keyed = masked, keyed and transforms is not None and transforms.transform is not None
        self._context = functools.partial(
            Context, lanes=lanes, blanks=blanks, device=default_device(), unhurried=unhurried
        )
        self._known: dict[Any, _Routing] = {}

    def send(self, request: Request, batch: Tree, good: np.ndarray | None = None) -> InFlight:
        """The part of placing that is safe on any thread. `good` is false for the rows that are to be zeros."""
        leaves, routing = self._routed(request.layout, batch)
        batches, size = len(request.rows), 0
        for index, resident in enumerate(routing.resident):
            size += size_in_bytes(leaves[index]) // batches if resident is None else resident
            if resident is not None and good is not None:
                leaves[index] = np.where(good, leaves[index], -1)
        if self._masked:
            mask = np.ones(request.rows.size, bool) if request.mask is None else request.mask.ravel()
            leaves.append(mask if good is None else mask & good)
        if self._keyed:
            leaves.append(request.keys.reshape(-1, 2))
        steps = self._transforms and self._transforms.step_argument(np.array(request.steps))
        sent = [way.send(leaf, batches) for way, leaf in zip(routing.routes, leaves)]
        return InFlight(routing, sent, steps, request.layout.size, size)

    def arrive(self, flight: InFlight) -> Iterator[Any]:
        """The items. If they must come `in_turn`, each is finished only when it is asked for."""
        routing = flight.routing
        columns = [way.arrive(sent) for way, sent in zip(routing.routes, flight.sent)]
        items = map(routing.structure.unflatten, zip(*columns))
        return map(functools.partial(self._transformed, flight), itertools.count(), items) if routing.finish else items

    def _transformed(self, flight: InFlight, index: int, parts: Any) -> Tree:
        step = None if flight.steps is None else flight.steps[index]
        if step is not None and self._targets.spanning:  # JAX would have the processes compare a NumPy argument
            step = put(step, cut(self._targets.first, 0))
        return flight.routing.finish(flight.routing.constants, *parts, step)

    def prepare(self, layout: Layout, batch: Tree) -> None:
        """Trace the transforms for batches with leaves like `batch`'s, and raise if those do not fit the shardings."""
        self._routed(layout, batch)

    def spec(self, layout: Layout, batch: Tree) -> Tree:
        """What an item looks like."""
        routing = self._routed(layout, batch)[1]
        item = routing.structure.unflatten([way.spec for way in routing.routes])
        if self._transforms is None:
            return item
        steps = self._transforms.step_argument(np.zeros(1, int))
        return routing.finish.eval_shape(routing.constants, *item, None if steps is None else steps[0])

    def _routed(self, layout: Layout, batch: Tree) -> tuple[list[Array], _Routing]:
        leaves, structure = jax.tree.flatten(batch)
        kind = layout, structure, *[(leaf.shape[1:], leaf.dtype) for leaf in leaves]
        if (routing := self._known.get(kind)) is None:
            routing = self._known[kind] = self._routing(layout, batch)
        return leaves, routing

    def _routing(self, layout: Layout, batch: Tree) -> _Routing:
        (leaves, structure), first = jax.tree.flatten(batch), self._targets.first
        arrays = for_each_leaf(self._resident, batch)
        gathered = [array for array in arrays if array is not None and not is_on_host(array)]
        size = layout.slots.size * sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in gathered)
        room = max(1, min(_AT_ONCE, PREFETCH_BYTES // max(1, size)))
        context = self._context(layout, stack=min(STACK, room))
        leaves = [leaf if array is None else array for leaf, array in zip(leaves, arrays)]
        routes = []
        for index, (leaf, target) in enumerate(zip(leaves, self._targets.of_leaves(structure.unflatten(leaves)))):
            routes.append(route(leaf, target, context, functools.partial(leaf_name, structure, index)))
            if self._transforms and isinstance(routes[-1], Stay):
                raise TypeError(
                    f"Transforms run on devices, and none can hold {leaf_name(structure, index)}, whose dtype is "
                    f"{leaf.dtype}. Turn it into numbers of one shape, or drop it, with host_transform."
                )
        sizes = [None if x is None else math.prod(way.held) * x.dtype.itemsize for x, way in zip(arrays, routes)]
        finish = constants = None
        if self._transforms:
            specs = structure.unflatten([way.spec for way in routes])
            stage, constants = self._transforms.stage(specs, layout.shape, self._masked)
            finish = compiled(stage)
        mask, keys = _NO_MASK if self._masked else None, _NO_KEYS if self._keyed else None
        routes += [Upload(leaf, first, context, lambda: "The mask") for leaf in (mask, keys) if leaf is not None]
        parts = (batch, mask, keys) if self._transforms else batch if mask is None else (batch, mask)
        in_turn = finish is not None or any(way.in_turn for way in routes)
        deferred, at_once = size - 4 * layout.slots.size * len(gathered), room - room % context.stack
        return _Routing(routes, jax.tree.structure(parts), sizes, finish, constants, in_turn, deferred, at_once)
