"""What each process of test_hosts.py runs: `host_programs.py program,... port index count folder`."""

import functools
import itertools
import json
import os
import signal
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from helpers import Recorder
from jax import NamedSharding, P
from jax.sharding import AxisType, Mesh

import jaxload

program, port, index, count, folder = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), Path(sys.argv[5])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    f"127.0.0.1:{port}",
    count,
    index,
    cluster_detection_method="deactivate",
    coordinator_bind_address=f"127.0.0.1:{port}",
    shutdown_timeout_seconds=5 if program == "failing" else 120,
)
KEY, DEVICES = jax.random.key(5), np.array(jax.devices())
LINE = NamedSharding(Mesh(DEVICES, "d"), P("d"))


@functools.cache
def replicator(mesh):
    return jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P()))


def whole(tree, mesh=LINE.mesh):
    """Every process gets all of it. This communicates, like a training step."""
    return jax.tree.map(lambda x: np.asarray(x).tolist(), replicator(mesh)(tree))


def noisy(key, x):
    return x, jax.random.bits(key)


def topologies():
    results = {}
    grids = {
        "line": LINE.mesh,
        "data across hosts": Mesh(DEVICES.reshape(-1, 2), ("d", "m"), (AxisType.Explicit,) * 2),
        "model across hosts": Mesh(DEVICES.reshape(2, -1).T, ("d", "m")),
    }
    for name, mesh in grids.items():
        sharding, source = NamedSharding(mesh, P("d")), Recorder(200)
        spread = jax.make_array_from_callback((200,), sharding, np.arange(200).__getitem__)
        options = {"epoch": 1, "sharding": sharding, "last_batch": "pad", "transform": noisy}
        for kind, data in {
            "source": source,
            "numpy": np.arange(200),
            "local": jnp.arange(200),
            "spread": spread,
        }.items():
            batches, held = jaxload.epoch_iter(KEY, data, 8 if kind != "source" else 16, **options), set()
            items = []
            for item in batches:
                held.update(row for shard in item[0][0].addressable_shards for row in shard.data.tolist())
                items.append(whole(item, mesh))
            results[f"{name}, {kind}"] = items
            assert kind != "source" or {*np.concatenate(source.asked).tolist()} == {0, *held}  # row 0 gives the spec
        ys = jaxload.scan_epoch(KEY, spread, 8, lambda c, x: (c, x), None, **options)[1]
        results[f"{name}, scan"] = whole(ys, mesh)
        accumulated = jaxload.batch_at(KEY, range(200), (2, 8), step=12, sharding=NamedSharding(mesh, P(None, "d")))
        results[f"{name}, steps"] = whole(
            (accumulated, jaxload.gather(range(200), np.arange(8), sharding=sharding)), mesh
        )
    return results


def refusals():
    def refusal(entry=jaxload.epoch_iter, **change):
        try:
            entry(**{"key": KEY, "data": range(64), "batch_size": 8, "epoch": 0, "sharding": LINE, **change})
        except (ValueError, TypeError) as error:
            return str(error)

    return {
        "neither": refusal(sharding=None),
        "both": refusal(shard=(index, count)),
        "key": refusal(key=jax.random.key(index)),
        "length": refusal(data=range(64 + 8 * index)),
        "epoch": refusal(epoch=index),
        "scan": refusal(jaxload.scan_epoch, epoch=index, f=lambda c, x: (c, x), init=0),
        "one fails": refusal(data=range(64 + index)),
        "agreed": refusal(),
        "own slice": next(jaxload.step_iter(None, range(8), 4, shuffle=False, shard=(index, count))).tolist(),
    }


def streams():
    results = {}
    for files, devices in itertools.product(["one", "uneven"], [DEVICES[:, None], DEVICES.reshape(2, -1)]):
        mesh, name = Mesh(devices, ("d", "m")), f"{files} on {devices.shape}"
        options = {"sharding": NamedSharding(mesh, P("d")), "host_transform": lambda _, line: int(line)}
        batches = jaxload.stream_iter(KEY, folder / files, 16, epoch=0, num_steps=8, **options)
        results[name] = [
            (whole(batch, mesh), [(shard.index[0].start, shard.data.tolist()) for shard in batch.addressable_shards])
            for batch in batches
        ]
    return results


def hiccup():
    """One process has a passing fault in a group of batches, beside a leaf that all gather together."""
    import zarr

    class Store(zarr.storage.MemoryStore):
        faults = index

        async def get(self, name, *arguments, **options):
            if name == "c/3" and Store.faults:
                Store.faults -= 1
                raise OSError("a passing fault")
            return await super().get(name, *arguments, **options)

    stored = zarr.create_array(Store(), shape=(400,), dtype=int, chunks=(50,))
    Store.faults, stored[:] = 0, np.arange(400)
    Store.faults, spread = index, jax.make_array_from_callback((400,), LINE, np.arange(400).__getitem__)
    batches = [whole(batch) for batch in jaxload.epoch_iter(KEY, (spread, stored), 8, epoch=0, sharding=LINE)]
    return len(batches), all(one == other for one, other in batches), Store.faults


def heavy():
    """Workers, a bad row and both transforms."""
    data = jaxload.map_rows(range(24), lambda row: 1 // int(row != 5) * row)
    options = {"workers": count - 1, "max_bad_rows": 1, "transform": noisy, "sharding": LINE}
    mixing = lambda key, item, step: jax.tree.map(lambda leaf: jnp.roll(leaf, step + 1), item)  # noqa: E731
    batches = jaxload.epoch_iter(KEY, data, 8, epoch=0, batch_transform=mixing, **options)
    return [whole(item) for item in batches], batches.cursor


def caching():
    built = []

    def prepare(file):
        built.append(int(Path(file).stem))
        time.sleep(0.1)
        return jaxload.map_rows(jaxload.from_lines(file), int)

    whole(jaxload.batch_at(None, range(8), 8, step=0, shuffle=False, sharding=LINE))  # so that all start together
    return jaxload.cache_files(folder / "even", prepare, folder / "cache", threads=1, version=1)[:].tolist(), built


def training():
    """Three epochs. With KILL set, every process dies a little after the checkpoint at step 7."""
    import orbax.checkpoint as ocp

    step = jax.jit(lambda weight, batch: weight * 3 + (batch[0].astype(np.uint32) ^ batch[1]).sum())
    weight = jax.make_array_from_callback((), NamedSharding(LINE.mesh, P()), lambda _: np.uint32(0))
    state, seen, checkpointer = {"weight": weight, "cursor": jaxload.Cursor()}, [], ocp.StandardCheckpointer()
    if (folder / "saved").exists():
        state = checkpointer.restore(folder / "saved", state)
    for epoch in range(3):
        batches = jaxload.epoch_iter(
            KEY, Recorder(40), 8, epoch=epoch, sharding=LINE, transform=noisy, resume=state["cursor"]
        )
        for batch in batches:
            state = {"weight": step(state["weight"], batch), "cursor": batches.cursor}
            seen.append(whole((batch, state["weight"])))
            if "KILL" in os.environ and len(seen) == 7:
                checkpointer.save(folder / "saved", state)
                checkpointer.wait_until_finished()
            if "KILL" in os.environ and len(seen) == 9:
                os.kill(os.getpid(), signal.SIGKILL)
    return seen


def failing():
    def fail(ids):
        if index == 1 and ids[0] > 40:
            os.kill(os.getpid(), signal.SIGKILL) if "KILL" in os.environ else 1 / 0

    return [whole(batch) for batch in jaxload.epoch_iter(None, Recorder(800, fail), 8, shuffle=False, sharding=LINE)]


print("RESULT", json.dumps({name: globals()[name]() for name in program.split(",")}))
