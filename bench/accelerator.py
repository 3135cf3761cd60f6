"""Copies, overlap and gathers on an accelerator. This needs no peer."""

import collections
import functools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import jaxload
from bench.harness import KEY, drain, figure, loop, timed, train


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def epochs(data, size, consume):
    return lambda epoch: consume(jaxload.epoch_iter(KEY, data, size, epoch=epoch))


def bandwidth(images, cores):
    on_device = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    pinned, resident = jax.device_put(images, on_device.with_memory_kind("pinned_host")), jax.device_put(images)
    words = jax.device_put(images.reshape(-1).view(np.uint32))  # XLA copies bytes more slowly
    flip, pool, rng = jax.jit(jnp.invert), ThreadPoolExecutor(cores), np.random.default_rng(0)
    blocks, passes = np.ones((cores, 256, *images.shape[1:]), np.uint8), 8

    def gather(block):
        for _ in range(passes * len(images) // (256 * cores)):
            images.take(rng.integers(len(images), size=256), 0, block, "clip")

    def steps(data):
        return lambda _: drain(jaxload.step_iter(KEY, data, 256, num_steps=passes * len(images) // 256))

    def again(copy):
        return lambda _: drain(copy().block_until_ready() for _ in range(passes))

    times = timed(
        {
            "a copy from pinned memory": again(lambda: jax.device_put(pinned, on_device)),
            "NumPy's gather alone, on every core": lambda _: list(pool.map(gather, blocks)),
            "Host batches of 39 MB": steps(images),
            "a copy in device memory": again(lambda: flip(words)),
            "Resident gathers of 39 MB": steps(resident),
        }
    )
    for name, seconds in times.items():
        if name.startswith("a copy"):
            limit, least = name, seconds
        else:
            yield name, f"{figure(passes * images.nbytes / seconds / 1e9)} GB/s, {least / seconds:.0%} of {limit}"


def by_hand(images, size, steps):
    """Threads gather and upload three batches ahead."""
    rng = np.random.default_rng(0)
    with ThreadPoolExecutor(2) as pool:
        ahead = collections.deque()
        for step in range(steps + 3):
            if step < steps:
                ahead.append(pool.submit(lambda: jax.device_put(images[rng.integers(len(images), size=size)])))
            if step >= 3:
                yield ahead.popleft().result()


def beside_a_step(images, steps=200):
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
            "by hand": lambda: by_hand(images, 64, steps),
        }
        times = timed({name: lambda _, x=x, b=blocking: run(x, rounds, b) for name, x in runs.items()})
        alone, ours, theirs = times.values()
        name = f"Batches of 10 MB beside a step of {alone / steps * 1e3:.1f} ms, {'awaited' if blocking else 'queued'}"
        yield name, f"{ours / alone - 1:.1%} longer than the steps alone; {theirs / alone - 1:.1%} with threads by hand"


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
        bandwidth(images, cores),
        beside_a_step(images),
        against_the_loop((60_000, 28, 28), 128),
        against_the_loop((50_000, 32, 32, 3), 256),
        against_the_loop((20_000, 112, 112, 3), 64),
    ]
    yield from ({"measure": name, "result": result} for part in parts for name, result in part)
