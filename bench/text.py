"""Mixing, packing and weighted sampling."""

import itertools
import time

import grain
import numpy as np
import torch

import jaxload
from bench.harness import KEY, Peak, drain, figure, timed


def row(name, unit, count, runs):
    (ours, other), (_, against) = timed(runs).values(), runs
    rates = [f"{figure(count / seconds)} {unit}/s" for seconds in (ours, other)]
    return {"workload": name, "jaxload": rates[0], "against": against, "theirs": rates[1], "×": f"{other / ours:.1f}"}


def alone(name, result):
    return {"workload": name, "jaxload": result, "against": "", "theirs": "", "×": ""}


def documents(n):
    sizes = np.random.default_rng(0).lognormal(np.log(300), 1, n).astype(int).clip(1, 2048)
    prefixes = np.fromiter((np.ones(size, np.int32) for size in range(2049)), object)
    return prefixes[sizes], sizes


def mix(steps=400, size=128):
    sets, weights = [np.ones((n, 128), np.int32) for n in (100_000, 30_000, 5000)], [0.6, 0.3, 0.1]
    mixed = jaxload.mix(sets, weights)

    def with_grain(seed):
        parts = [grain.MapDataset.source(each).shuffle(seed).repeat() for each in sets]
        batches = grain.MapDataset.mix(parts, weights).batch(size).to_iter_dataset(grain.ReadOptions(0, 0))
        drain(itertools.islice(batches, steps))

    runs = {"jaxload": lambda _: drain(jaxload.step_iter(KEY, mixed, size, num_steps=steps)), "Grain": with_grain}
    return row("`mix` of 3 sets, batch 128", "rows", steps * size, runs)


def pack(n=20_000, size=32):
    tokens, _ = documents(n)
    rows = [{"tokens": document} for document in tokens]

    def with_grain(seed):
        source = grain.MapDataset.source(rows).shuffle(seed).to_iter_dataset(grain.ReadOptions(0, 0))
        drain(
            grain.experimental.FirstFitPackIterDataset(
                source, length_struct={"tokens": 2048}, num_packing_bins=64
            ).batch(size)
        )

    packed = jaxload.pack(tokens, 2048)
    runs = {"jaxload": lambda epoch: drain(jaxload.epoch_iter(KEY, packed, size, epoch=epoch)), "Grain": with_grain}
    return row("`pack` to 2,048, batch 32", "documents", n, runs)


def plan(n=10**7):
    tokens, sizes = documents(n)
    start = time.perf_counter()
    packed = jaxload.pack(tokens, 2048)
    return alone(
        "`pack`'s plan for 10^7 documents",
        f"{time.perf_counter() - start:.1f} s, {sizes.sum() / len(packed) / 2048:.3%} full",
    )


def weighted(n, size=1024):
    weights = np.random.default_rng(0).random(n)
    order, sampler = jaxload.Weighted(weights), torch.utils.data.WeightedRandomSampler(weights, n)
    runs = {
        "jaxload": lambda epoch: drain(jaxload.epoch_iter(KEY, range(n), size, epoch=epoch, shuffle=order)),
        "PyTorch": lambda _: drain(torch.utils.data.BatchSampler(sampler, size, False)),
    }
    return row(f"`Weighted`, {n:,} rows, batch 1,024", "rows", n, runs)


def weighted_at_scale(n=10**8):
    weights = np.random.default_rng(0).random(n, np.float32)
    with Peak() as peak:
        start = time.perf_counter()
        order = jaxload.Weighted(weights)
        built = time.perf_counter()
        drain(jaxload.step_iter(KEY, range(n), 1024, num_steps=2000, shuffle=order))
        rate = 1024 * 2000 / (time.perf_counter() - built)
    return alone("`Weighted`, 10^8 rows", f"{figure(rate)} rows/s; built in {built - start:.1f} s, {peak.mb:.0f} MB")


def run():
    yield mix()
    yield pack()
    yield plan()
    yield weighted(10**5)
    yield weighted(10**7)
    yield weighted_at_scale()
