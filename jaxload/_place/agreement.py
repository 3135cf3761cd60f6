"""Making sure that the processes of a mesh load the same thing."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxload._order.keys import Key
from jaxload._plan.cursor import checksum


class Facts(NamedTuple):
    """What processes must agree on, as plain Python values."""

    key: Key | None
    data_length: Any
    shuffle: Any
    batch_size: Any
    steps_to_take: Any
    data_leaves: Any = None
    other_settings: Any = None


def check_processes(spanning: Any, has_sharding: bool, shard: Any) -> None:
    if jax.process_count() > 1 and not has_sharding and shard is None:
        raise ValueError(
            f"There are {jax.process_count()} processes, and each would train on the same rows. Pass sharding= for "
            "global batches, or shard=(jax.process_index(), jax.process_count()) for each process's own slice. "
            "To give every process all the rows, pass shard=(0, 1), or a local device as sharding."
        )
    if spanning is not None and shard is not None:
        raise ValueError("shard= needs a sharding on this process's own devices. For a global mesh, leave shard out.")
    if spanning is not None and not spanning.addressable_devices:
        raise ValueError(f"Process {jax.process_index()} has no device in {spanning}. Call only on those that do.")


@contextlib.contextmanager
def agreement(spanning: Any) -> Iterator[Callable[[Callable[[], Facts]], None]]:
    """Check a call's arguments inside this, and hand it a function that gives the `Facts`.

    A process whose arguments are bad still takes part, so that the others raise too instead of waiting for it.
    """
    stated: list[Callable[[], Facts]] = []
    if spanning is None or not spanning.addressable_devices:
        yield stated.append
        return
    try:
        yield stated.append
        key, *others = stated[0]()
        facts = dict(zip(Facts._fields, [key and key.data.tolist(), *others]))
        mine = list(map(checksum, facts.values()))
    except Exception:
        _exchange(spanning.mesh, [0] * len(Facts._fields))
        raise
    everyone = _exchange(spanning.mesh, mine)
    if failed := [process for process, theirs in everyone.items() if not any(theirs)]:
        raise ValueError(f"Process {failed[0]} refused its arguments to this call. Its own error says why.")
    for process, theirs in everyone.items():
        if topics := [topic for topic, one, other in zip(facts, mine, theirs) if one != other]:
            named, here = ", ".join(topics).replace("_", " "), facts[topics[0]]
            raise ValueError(
                f"Processes {jax.process_index()} and {process} disagree on the {named} (here: "
                f"{here!s:.200}). Every process must make the same call, with the same key and the whole data."
            )


def _exchange(mesh: Mesh, values: list[int]) -> dict[int, list[int]]:
    line = Mesh(mesh.devices.ravel(), "devices")
    row, sharding = np.array([values], np.int32), NamedSharding(line, PartitionSpec("devices"))
    table = _replicator(line)(jax.make_array_from_callback((line.size, len(values)), sharding, lambda _: row))
    return {device.process_index: theirs for device, theirs in zip(line.devices, np.asarray(table).tolist())}


@functools.lru_cache(maxsize=16)
def _replicator(line: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda table: table, out_shardings=NamedSharding(line, PartitionSpec()))
