"""Copies, overlap and gathers on an accelerator."""

import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxload
from bench.harness import KEY, drain, timed


def measures():
    device, images = jax.devices()[0], np.ones((4096, 224, 224, 3), np.uint8)
    on_device = jax.sharding.make_single_device_sharding(device)
    pinned, resident = jax.device_put(images, on_device.with_memory_kind("pinned_host")), jax.device_put(images)
    flip = jax.jit(jnp.invert)
    times = timed(
        {
            "pinned": lambda _: jax.device_put(pinned, on_device).block_until_ready(),
            "host": lambda epoch: drain(jaxload.epoch_iter(KEY, images, 256, epoch=epoch)),
            "memory": lambda _: flip(resident).block_until_ready(),
            "resident": lambda epoch: drain(jaxload.epoch_iter(KEY, resident, 256, epoch=epoch)),
        }
    )
    for name, ours, limit in ("Host batches", "host", "pinned"), ("Resident gathers", "resident", "memory"):
        yield name, f"{images.nbytes / times[ours] / 1e9:.1f} GB/s, {times[limit] / times[ours]:.0%} of a {limit} copy"

    weights = jnp.ones((1024, 1024))
    work = jax.jit(
        lambda x, rounds: jax.lax.fori_loop(0, rounds, lambda _, w: jnp.tanh(w @ w), weights + x[0, 0, 0, 0])
    )
    batch = jax.device_put(images[:64])
    (ten,) = timed({"": lambda _: work(batch, 10).block_until_ready()}).values()
    rounds = int(0.05 / ten) + 1  # a step of 5 ms or more
    start, batches = time.perf_counter(), jaxload.step_iter(KEY, images, 64, num_steps=300)
    for batch in batches:
        work(batch, rounds).block_until_ready()
    yield "Waiting beside a 5 ms step", f"{batches.stats.wait_seconds / (time.perf_counter() - start):.1%}"


def run(even_on_cpu=None):
    if jax.default_backend() == "cpu" and not even_on_cpu:
        yield {"measure": "All", "result": "not measured: this machine has no accelerator"}
    else:
        yield from ({"measure": name, "result": result} for name, result in measures())
