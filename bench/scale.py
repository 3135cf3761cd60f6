"""What should not grow, and whether loading hides behind a step."""

import itertools
import threading
import time

import jax
import numpy as np
import psutil
import torch

import jaxload
from bench.files import write_jsonl, write_parquet
from bench.harness import KEY, Peak, drain, figure, prepared, timed


def permutations():
    for n, name, other in (
        (
            10**6,
            "jax.random.permutation",
            lambda e: jax.random.permutation(jax.random.fold_in(KEY, e), 10**6).block_until_ready(),
        ),
        (10**7, "torch.randperm", lambda _: torch.randperm(10**7)),
    ):
        ours, theirs = timed(
            {"": lambda e, n=n: jaxload.permutation(KEY, n, epoch=e).block_until_ready(), name: other}
        ).values()
        yield f"`permutation`, {n:,} rows", f"{ours * 1e3:.0f} ms, {theirs / ours:.1f}× `{name}`"


def first_batches():
    with jax.enable_x64():
        for n, step in (10**7, 0), (10**9, 0), (10**12, 0), (10**7, 10**9), (10**12, 10**9):

            def first(_, n=n, step=step):
                next(jaxload.step_iter(KEY, range(n), 1024, resume=step))

            (seconds,) = timed({"": first}, seconds=0.3).values()
            with Peak() as peak:
                first(0)
            yield f"First batch, {n:.0e} rows, from step {step:,}", f"{seconds * 1e3:.1f} ms, {peak.mb:.0f} MB"


def shards():
    def run(count):
        return lambda _: drain(jaxload.step_iter(KEY, range(10**9), 256 * count, num_steps=2000, shard=(0, count)))

    times = timed({str(count): run(count) for count in (1, 32, 1024)})
    yield (
        "256 own rows a step, of 1, 32 and 1,024 shards",
        ", ".join(f"{s / 2000 * 1e6:.1f}" for s in times.values()) + " µs a step",
    )


def ten_times():
    def write_tokens(to):
        with open(to / "tokens.bin", "wb") as file:
            for _ in range(40):
                file.write(np.arange(50_000_000, dtype=np.uint16))

    tokens = prepared("tokens-10", write_tokens)
    table = prepared("parquet-40", lambda to: write_parquet(to, 4 * 10**7))
    text = prepared("jsonl-10", lambda to: write_jsonl(to, 2 * 10**6))
    blocks = jaxload.BlockShuffle(100_000, 8)
    for name, size, make, shuffle in (
        ("4 GB of tokens", 64, lambda: jaxload.windows(jaxload.from_tokens(tokens, np.uint16), 1025), True),
        ("Parquet, 2.9 GB decoded", 1024, lambda: jaxload.from_parquet(table), True),
        ("Parquet, 2.9 GB decoded, `BlockShuffle`", 1024, lambda: jaxload.from_parquet(table), blocks),
        ("JSON Lines, 2 × 10^6 rows", 256, lambda: jaxload.from_jsonl(text), True),
        ("The same, `from_lines`", 256, lambda: jaxload.from_lines(text), True),
        ("The same, `stream_iter`", 256, None, True),
    ):
        with Peak() as peak:
            start = time.perf_counter()
            batches = (
                jaxload.epoch_iter(KEY, make(), size, epoch=0, shuffle=shuffle)
                if make
                else jaxload.stream_iter(KEY, text, size, epoch=0)
            )
            drain(batches)
            rate = batches.stats.batches * size / (time.perf_counter() - start)
        yield f"First epoch, with indexing: {name}", f"{figure(rate)} rows/s, {peak.mb:.0f} MB"


class Distant:
    def __len__(self):
        return 10**6

    def __getitem__(self, rows):
        time.sleep(0.05)
        return np.zeros((len(rows), 784), np.uint8)


def hiding():
    small, large = np.ones((60_000, 784), np.uint8), np.ones((3000, 224, 224, 3), np.uint8)
    for name, data, seconds, steps in (
        ("100 kB batches, 5 ms step", small, 0.005, 600),
        ("19 MB batches, 10 ms step", large, 0.01, 300),
        ("storage with 50 ms of latency, 60 ms step", Distant(), 0.06, 100),
    ):
        drain(jaxload.step_iter(KEY, data, 128, num_steps=64))
        start, batches = time.perf_counter(), jaxload.step_iter(KEY, data, 128, num_steps=steps)
        for _ in batches:
            time.sleep(seconds)  # as when an accelerator computes
        yield (
            f"Waiting, first batch included: {name}",
            f"{batches.stats.wait_seconds / (time.perf_counter() - start):.1%}",
        )


def soak():
    data, process = np.ones((10_000, 8), np.float32), psutil.Process()
    endless = jaxload.step_iter(KEY, data, 8)

    def abandon(count):
        for epoch in range(count):
            next(jaxload.epoch_iter(KEY, data, 8, epoch=epoch))

    drain(itertools.islice(endless, 50_000))
    abandon(500)
    before = threading.active_count(), process.num_fds()
    with Peak() as peak:
        drain(itertools.islice(endless, 10**6))
        abandon(10**4)
    threads, descriptors = threading.active_count() - before[0], process.num_fds() - before[1]
    yield (
        "10^6 batches, then 10^4 abandoned iterators",
        f"{peak.mb:+.0f} MB, {threads:+} threads, {descriptors:+} descriptors",
    )


def run(only=None):
    for part in permutations, first_batches, shards, ten_times, hiding, soak:
        if only in (None, part.__name__):
            yield from ({"measure": name, "result": result} for name, result in part())
