"""Groups of rows in, items for the user out."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.profiler import TraceAnnotation

from jaxload._arrays import Tree
from jaxload._checks import config
from jaxload._place.programs import programs
from jaxload._place.routes import Route, Stay, Trip, route
from jaxload._place.settings import Settings
from jaxload._place.shardings import Targets
from jaxload._place.transform import on_batch
from jaxload._plan.requests import Request
from jaxload._read.source import leaf_name

STACK = 8  # batches for each dispatch; XLA would hand a program with more outputs to other threads
_MOST_KINDS = 5  # of leaf, by shape and dtype, that are worth a compilation each


class Parcel(NamedTuple):
    structure: Any  # of (batch, mask, keys)
    routes: list[Route]
    sent: list[list[Any]]  # for each leaf, a piece for each stack of batches


class Placer:
    def __init__(self, targets: Targets, transform: Callable[..., Any] | None, settings: Settings) -> None:
        self.targets, self.transform, self.settings = targets, transform, settings
        self._transform: Any = None
        if transform is not None:
            self._transform = programs(transform).built(on_batch, targets.first, targets.rank)
        self.stack = self.lanes = 1
        self._routes: dict[Any, list[Route]] = {}

    def send(self, request: Request, batch: Tree) -> Parcel:
        """The part of placing that is safe on any thread."""
        leaves, structure, routes = self._plan(request, batch)
        return Parcel(structure, routes, [way.send(leaf, request.rows) for way, leaf in zip(routes, leaves)])

    def deliver(self, parcel: Parcel) -> Iterator[Any]:
        """A few items at a time, so that their memory is used again while it is in the processor's cache."""
        structure, routes, sent = parcel
        for pieces in zip(*sent):
            with self.settings(), TraceAnnotation("jaxload.place"):
                columns = [way.split(piece) for way, piece in zip(routes, pieces)]
            for batch, mask, keys in map(structure.unflatten, zip(*columns)):
                yield batch if mask is None and not self._transform else self._item(self._transform, batch, mask, keys)

    def spec(self, request: Request, batch: Tree) -> Tree:
        """What an item looks like. This also finds whatever does not fit the shardings or the transform."""
        _, structure, routes = self._plan(request, batch)
        transform = self._transform
        return self._item(transform and transform.eval_shape, *structure.unflatten([way.spec for way in routes]))

    def _item(self, transform: Callable[..., Tree] | None, batch: Tree, mask: Any, keys: Any) -> Any:
        if transform:
            with self.settings():
                batch = transform(keys, batch)
        return batch if mask is None else (batch, mask)

    def _plan(self, request: Request, batch: Tree) -> tuple[list[Any], Any, list[Route]]:
        mask = None if request.mask is None else request.mask.reshape(-1)
        keys = None if request.keys is None or not self._transform else request.keys.reshape(-1, 2)
        leaves, structure = jax.tree.flatten((batch, mask, keys))
        kinds = tuple((leaf.shape[1:], leaf.dtype) for leaf in leaves)
        if (routes := self._routes.get((request.layout, structure, kinds))) is None:
            if len(self._routes) > 64:  # a host_transform may give ever new shapes
                self._routes = {}
            targets = self.targets.of_leaves(batch)
            targets += [self.targets.first] * (len(leaves) - len(targets))
            trip = Trip(
                request.layout,
                self.stack,
                len(set(kinds)) <= _MOST_KINDS,
                self.lanes,
                bool(self._transform),
                default_device(),
            )
            names = [functools.partial(leaf_name, structure.children()[0], index) for index in range(len(leaves))]
            trips = [trip] * len(leaves)
            if mask is not None:  # it goes straight to the user
                trips[structure.children()[0].num_leaves] = trip._replace(compiled=False)
            routes = list(map(route, leaves, targets, trips, names))
            for way, name in zip(routes, names):
                if self._transform and isinstance(way, Stay):
                    raise TypeError(
                        f"transform runs on devices, and none can hold {name()}, whose dtype is {way.spec.dtype}. "
                        "Turn it into numbers of one shape, or drop it, with host_transform."
                    )
            self._routes[request.layout, structure, kinds] = routes
        return leaves, structure, routes


def default_device() -> Any:
    chosen = config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def blank(layout: Any, padded: bool, keyed: bool) -> Request:
    """A request for no batches, to learn what an item looks like."""
    shape = (0, *layout.slots.shape)
    mask, keys = np.zeros(shape, bool) if padded else None, np.zeros((*shape, 2), np.uint32) if keyed else None
    return Request(0, layout, np.zeros(shape, np.int64), mask, keys)
