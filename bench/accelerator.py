"""Copies, overlap and gathers on an accelerator. This needs no peer."""

import functools
import os
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxload
from bench.harness import KEY, drain, figure, loop, timed, train


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def epochs(data, size, consume):
    return lambda epoch: consume(jaxload.epoch_iter(KEY, data, size, epoch=epoch))


def bandwidth(images):
    on_device = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    pinned, resident = jax.device_put(images, on_device.with_memory_kind("pinned_host")), jax.device_put(images)
    flip = jax.jit(jnp.invert)
    runs = {
        "a copy from pinned memory": lambda _: jax.device_put(pinned, on_device).block_until_ready(),
        "Host batches": epochs(images, 256, drain),
        "a copy in device memory": lambda _: flip(resident).block_until_ready(),
        "Resident gathers": epochs(resident, 256, drain),
    }
    times = list(timed(runs).items())
    for (limit, least), (name, seconds) in zip(times[::2], times[1::2]):
        yield f"{name} of 39 MB", f"{figure(images.nbytes / seconds / 1e9)} GB/s, {least / seconds:.0%} of {limit}"


def beside_a_step(images, steps=300):
    @functools.partial(jax.jit, static_argnums=2)
    def work(weights, batch, rounds):  # unrolled, since the host would have to watch a loop on the device
        weights += batch[0, 0, 0, 0]
        return jax.lax.fori_loop(0, rounds, lambda _, w: jnp.tanh(w @ w), weights, unroll=True)

    def run(batches, rounds, blocking):
        start, result = time.perf_counter(), weights
        for each in batches():
            result = work(result, each, rounds)
            if blocking:
                result.block_until_ready()
        result.block_until_ready()
        return time.perf_counter() - start

    side = 256 if jax.default_backend() == "cpu" else 4096
    weights, batch = jnp.asarray(noise(side, side), jnp.bfloat16), jax.device_put(images[:64])
    ten = min(run(lambda: [batch], 10, True) for _ in range(5))
    rounds = int(0.05 / ten) + 1  # a step of about 5 ms
    for blocking in True, False:
        runs = {
            "alone": lambda: [batch] * steps,
            "loaded": lambda: jaxload.step_iter(KEY, images, 64, num_steps=steps),
        }
        alone, loaded = timed({name: lambda _, x=x, b=blocking: run(x, rounds, b) for name, x in runs.items()}).values()
        name = f"Batches of 10 MB beside a step of {alone / steps * 1e3:.1f} ms, {'awaited' if blocking else 'queued'}"
        yield name, f"{loaded / alone - 1:.1%} longer than the steps alone"


def against_the_loop(shape, size):
    data = (noise(*shape), np.arange(shape[0], dtype=np.int32))
    runs = {
        "NumPy data": epochs(data, size, train),
        "resident": epochs(jax.device_put(data), size, train),
        "the NumPy loop": lambda epoch: train(loop(data, size, epoch)),
    }
    times = (f"{name} {figure(seconds / -(-shape[0] // size) * 1e6)}" for name, seconds in timed(runs).items())
    yield f"µs for a batch of {data[0][:size].nbytes / 1e3:,.0f} kB, with the trivial step", ", ".join(times)


def run(even_on_cpu=None):
    if jax.default_backend() == "cpu" and not even_on_cpu:
        print("This machine has no accelerator, so that section stays as it is.", file=sys.stderr)
        return
    cores, images = len(os.sched_getaffinity(0)), noise(512 if even_on_cpu else 16_384, 224, 224, 3)
    parts = [
        [("Machine", f"{jax.devices()[0].device_kind}, {cores} cores, JAX {jax.__version__}")],
        bandwidth(images),
        beside_a_step(images),
        against_the_loop((60_000, 28, 28), 128),
        against_the_loop((50_000, 32, 32, 3), 256),
        against_the_loop((20_000, 112, 112, 3), 64),
    ]
    yield from ({"measure": name, "result": result} for part in parts for name, result in part)
