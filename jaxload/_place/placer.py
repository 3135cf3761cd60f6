"""Groups of rows in, items for the user out."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.profiler import TraceAnnotation

from jaxload._arrays import Array, Tree
from jaxload._checks import config
from jaxload._place.programs import programs
from jaxload._place.routes import Route, Stay, Trip, route
from jaxload._place.settings import Settings
from jaxload._place.shardings import Targets
from jaxload._place.transform import on_batch
from jaxload._plan.layout import Layout
from jaxload._plan.requests import Request
from jaxload._read.source import leaf_name, size_in_bytes

STACK = 8  # batches for each dispatch; XLA would hand a program with more outputs to other threads
_MOST_KINDS = 5  # of leaf, by shape and dtype, that are worth a compilation each


class _Routing(NamedTuple):
    """How batches of one kind are placed. Their mask and keys, if any, are further leaves."""

    routes: list[Route]
    structure: Any  # of an item or, before a transform, of (batch, mask, keys)


class Parcel(NamedTuple):
    routing: _Routing
    sent: list[list[Any]]  # for each leaf, a piece for each stack of batches
    rows: int  # in each batch, globally
    bytes: int  # in each batch, read by this process


class Placer:
    def __init__(self, targets: Targets, transform: Callable[..., Any] | None, settings: Settings) -> None:
        self.targets, self.transform, self.settings = targets, transform, settings
        self._transform: Any = None
        if transform is not None:
            self._transform = programs(transform).built(on_batch, targets.first, targets.rank)
        self.stack = self.lanes = 1
        self._known: dict[Any, _Routing] = {}

    def send(self, request: Request, batch: Tree) -> Parcel:
        """The part of placing that is safe on any thread."""
        (leaves, further, routing), rows, layout = self._routed(request, batch), request.rows, request.layout
        sent = [way.send(leaf, rows) for way, leaf in zip(routing.routes, leaves + further)]
        return Parcel(routing, sent, layout.size, sum([_bytes(leaf, len(rows), layout.slots.size) for leaf in leaves]))

    def deliver(self, parcel: Parcel) -> Iterator[list[Any]]:
        """A few items at a time, so that their memory is used again while it is in the processor's cache."""
        routes, structure = parcel.routing
        for pieces in zip(*parcel.sent):
            with self.settings(), TraceAnnotation("jaxload.place"):
                columns = [way.split(piece) for way, piece in zip(routes, pieces)]
            items = map(structure.unflatten, zip(*columns))
            if self._transform:
                yield from ([self._transformed(self._transform, *parts)] for parts in items)
            else:
                yield list(items)

    def check(self, request: Request, batch: Tree) -> None:
        """Raise if the batch does not fit the shardings or the transform."""
        (self.spec if self._transform else self._routed)(request, batch)

    def spec(self, request: Request, batch: Tree) -> Tree:
        """What an item looks like."""
        routes, structure = self._routed(request, batch)[2]
        item = structure.unflatten([way.spec for way in routes])
        return self._transformed(self._transform.eval_shape, *item) if self._transform else item

    def _transformed(self, transform: Callable[..., Tree], batch: Tree, mask: Any, keys: Any) -> Any:
        with self.settings():
            batch = transform(keys, batch)
        return batch if mask is None else (batch, mask)

    def _routed(self, request: Request, batch: Tree) -> tuple[list[Array], list[Array], _Routing]:
        """The batch's leaves, the further ones, and their routing."""
        leaves, structure = jax.tree.flatten(batch)
        mask = None if request.mask is None else request.mask.reshape(-1)
        keys = None if request.keys is None or not self._transform else request.keys.reshape(-1, 2)
        kind = request.layout, structure, *[(leaf.shape[1:], leaf.dtype) for leaf in leaves]
        if (routing := self._known.get(kind)) is None:
            if len(self._known) > 64:  # a host_transform may give ever new shapes
                self._known = {}
            routing = self._known[kind] = self._routing(request.layout, batch, mask, keys)
        return leaves, [leaf for leaf in (mask, keys) if leaf is not None], routing

    def _routing(self, layout: Layout, batch: Tree, mask: Array, keys: Array) -> _Routing:
        leaves, structure = jax.tree.flatten(batch)
        few_kinds = len({(leaf.shape[1:], leaf.dtype) for leaf in leaves}) <= _MOST_KINDS
        trip = Trip(layout, self.stack, few_kinds, self.lanes, bool(self._transform), default_device())
        routes = []
        for index, (leaf, target) in enumerate(zip(leaves, self.targets.of_leaves(batch))):
            routes.append(route(leaf, target, trip, functools.partial(leaf_name, structure, index)))
            if self._transform and isinstance(routes[-1], Stay):
                raise TypeError(
                    f"transform runs on devices, and none can hold {leaf_name(structure, index)}, whose dtype is "
                    f"{leaf.dtype}. Turn it into numbers of one shape, or drop it, with host_transform."
                )
        if mask is not None:  # it goes straight to the user
            routes.append(route(mask, self.targets.first, trip._replace(compiled=False), lambda: "The mask"))
        if keys is not None:
            routes.append(route(keys, self.targets.first, trip, lambda: "The keys"))
        parts = (batch, mask, keys) if self._transform else batch if mask is None else (batch, mask)
        return _Routing(routes, jax.tree.structure(parts))


def _bytes(leaf: Array, batches: int, rows: int) -> int:
    if isinstance(leaf, np.ndarray):
        return size_in_bytes(leaf) // batches
    return rows * math.prod(leaf.shape[1:]) * leaf.dtype.itemsize


def default_device() -> Any:
    chosen = config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def blank(layout: Layout, padded: bool, keyed: bool) -> Request:
    """A request for no batches, to learn what an item looks like."""
    shape = (0, *layout.slots.shape)
    mask, keys = np.zeros(shape, bool) if padded else None, np.zeros((*shape, 2), np.uint32) if keyed else None
    return Request(0, layout, np.zeros(shape, np.int64), mask, keys)
