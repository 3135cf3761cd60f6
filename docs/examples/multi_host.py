"""Fit a line on several processes. `python multi_host.py 4` starts four here; any count gives the same fit."""

import socket
import subprocess
import sys

import jax
import numpy as np

import jaxload


def train():
    x = np.random.default_rng(0).normal(size=(1024, 2))
    data = x, x @ [2.0, -3.0]
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))

    @jax.jit
    def step(weights, x, y):
        return weights - 0.1 * jax.grad(lambda weights: ((x @ weights - y) ** 2).mean())(weights)

    weights = np.zeros(2, np.float32)
    # Every process makes the same call, with the global batch size. Each reads only its own rows.
    for x, y in jaxload.step_iter(jax.random.key(0), data, 64, num_steps=20, sharding=sharding):
        weights = step(weights, x, y).block_until_ready()
    if jax.process_index() == 0:
        rows = len(x.addressable_data(0))
        print(f"{jax.process_count()} processes, {rows} rows a device: {np.asarray(weights).round(3)}")


if len(sys.argv) == 4:
    count, index, address = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    jax.config.update("jax_platforms", "cpu")
    # On a cluster, jax.distributed.initialize() finds all this by itself.
    jax.distributed.initialize(
        address, count, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    train()
else:
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 2
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, __file__, str(count), str(index), address]) for index in range(count)]
    sys.exit(any([worker.wait() for worker in workers]))
