"""Mixing, packing, buckets, windows and weighted sampling."""

import itertools
import time

import grain
import numpy as np
import pyarrow as pa
import torch

import jaxload
from bench.harness import KEY, Peak, drain, figure, loop, timed, train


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


def pairs(n=20_000, size=32):
    (prompts, sizes), lengths = documents(2 * n), {"prompt": 1024, "answer": 2048}
    prompts, answers = np.fromiter((row[:1024] for row in prompts[:n]), object), prompts[n:]
    rows, made = [{"prompt": one, "answer": other} for one, other in zip(prompts, answers)], {}

    def with_grain(seed):
        source = grain.MapDataset.source(rows).shuffle(seed).to_iter_dataset(grain.ReadOptions(0, 0))
        packed = grain.experimental.FirstFitPackIterDataset(source, length_struct=lengths, num_packing_bins=64)
        made["Grain"] = sum(len(batch["prompt"]) for batch in packed.batch(size))

    start = time.perf_counter()
    made["jaxload"] = len(packed := jaxload.pack({"prompt": prompts, "answer": answers}, lengths))
    planning = time.perf_counter() - start

    def with_jaxload(epoch):
        drain(jaxload.epoch_iter(KEY, packed, size, epoch=epoch))

    result = row(
        f"`pack` of pairs, after a plan of {planning:.2f} s", "pairs", n, {"jaxload": with_jaxload, "Grain": with_grain}
    )
    full = {name: (sizes[:n].clip(0, 1024).sum() + sizes[n:].sum()) / count / 3072 for name, count in made.items()}
    return result | {
        "jaxload": f"{result['jaxload']}, {full['jaxload']:.0%} full",
        "theirs": f"{result['theirs']}, {full['Grain']:.0%} full",
    }


def buckets(kind, n=30_000, size=64):
    sizes = np.random.default_rng(0).integers(1, 129, n)
    texts, order = (
        np.fromiter((np.ones(each, np.int32) for each in sizes), object),
        jaxload.Buckets(sizes, [32, 64, 128]),
    )
    column = pa.array(list(texts))
    data = texts if kind == "NumPy objects" else jaxload.from_arrow(pa.table({"x": column}))["x"]

    def by_hand(epoch):
        for (ids,) in loop((np.arange(n),), size, epoch):
            padded = np.zeros((len(ids), 128), np.int32)
            for out, text in zip(padded, texts[ids] if data is texts else column.take(ids).to_numpy(False)):
                out[: len(text)] = text
            yield padded

    runs = {
        "jaxload": lambda epoch: train(jaxload.epoch_iter(KEY, data, size, epoch=epoch, shuffle=order)),
        "padding by hand": lambda epoch: train(by_hand(epoch)),
    }
    return row(f"`Buckets` over {kind}, with a step", "rows", n, runs)


def many_sets(count=1000):
    sets, start = {f"set {index}": np.ones((5000 + index, 16), np.int32) for index in range(count)}, time.perf_counter()
    batches = jaxload.step_iter(KEY, jaxload.mix(sets, dict.fromkeys(sets, 1)), 256, num_steps=2000)
    next(batches)
    first = time.perf_counter()
    drain(batches)
    rate = figure(256 * 1999 / (time.perf_counter() - first))
    return alone("`mix` of 1,000 sets", f"first batch in {first - start:.2f} s, then {rate} rows/s")


def episodes(count=10**6):
    ids = np.repeat(np.arange(count, dtype=np.int32), 100)
    with Peak() as peak:
        start = time.perf_counter()
        windows = jaxload.windows(range(len(ids)), 16, 1, groups=ids)
        next(jaxload.step_iter(KEY, windows, 256))
        seconds = time.perf_counter() - start
    return alone("`windows` over 10^6 episodes", f"{figure(len(windows))} windows in {seconds:.2f} s, {peak.mb:.0f} MB")


def run():
    yield from (mix(), many_sets(), pack(), pairs(), plan(), buckets("NumPy objects"), buckets("an Arrow column"))
    yield from (episodes(), weighted(10**5), weighted(10**7), weighted_at_scale())
