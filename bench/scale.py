"""What should not grow, and whether loading hides behind a step."""

import itertools
import threading
import time

import jax
import numpy as np
import psutil
import torch

import jaxload
from bench import data
from bench.harness import KEY, Peak, drain, figure, fresh_index, timed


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
            batches = jaxload.step_iter(KEY, range(n), 1024)
            (asking,) = timed({"": lambda _, at=batches.rows_at, step=step: at(step)}, seconds=0.1).values()
            result = f"{seconds * 1e3:.1f} ms, {peak.mb:.0f} MB; `rows_at` {asking * 1e3:.2f} ms"
            yield f"First batch, {n:.0e} rows, from step {step:,}", result


def shards():
    def run(count):
        return lambda _: drain(jaxload.step_iter(KEY, range(10**9), 256 * count, num_steps=2000, shard=(0, count)))

    times = timed({str(count): run(count) for count in (1, 32, 1024)})
    yield (
        "256 own rows a step, of 1, 32 and 1,024 shards",
        ", ".join(f"{s / 2000 * 1e6:.1f}" for s in times.values()) + " µs a step",
    )


def ten_times():
    def opened(reader, path, size, **options):
        return lambda: jaxload.epoch_iter(KEY, reader(path, index=index), size, epoch=0, **options), size

    def sequences(path, **_):
        return jaxload.windows(jaxload.from_tokens(path, np.uint16), 1025)

    table, text = data.parquet(4 * 10**7), data.jsonl(2 * 10**6)
    for name, (start, size) in {
        "4 GB of tokens": opened(sequences, data.tokens(1_950_000), 64),
        "Parquet, 2.9 GB decoded": opened(jaxload.from_parquet, table, 1024),
        "The same, `BlockShuffle`": opened(jaxload.from_parquet, table, 1024, shuffle=jaxload.BlockShuffle(100_000, 8)),
        "JSON Lines, 2 million rows": opened(jaxload.from_jsonl, text, 256),
        "The same, `from_lines`": opened(jaxload.from_lines, text, 256),
        "The same, `stream_iter`": (lambda: jaxload.stream_iter(KEY, text, 256, epoch=0), 256),
        "CSV, 5 million rows": opened(jaxload.from_csv, data.csv(5 * 10**6), 1024),
        "Tar, 1.2 million samples": opened(jaxload.from_tar, data.tars(1_200_000), 256),
        "TFRecord, 2 million records": opened(jaxload.from_tfrecord, data.tfrecords(2 * 10**6), 256),
        "ArrayRecord, 1.2 million records": opened(jaxload.from_array_record, data.array_records(1_200_000), 256),
    }.items():
        index = fresh_index()
        with Peak() as peak:
            began, batches, indexed = time.perf_counter(), start(), time.perf_counter()
            drain(batches)
            ended = time.perf_counter()
        rate, batches = figure(batches.stats.batches * size / (ended - indexed)), None
        (again,) = timed({"": lambda _, start=start: start()}, seconds=0, least=1).values()
        yield (
            name,
            f"opens in {indexed - began:.2f} s, again in {again:.2f} s; first epoch {rate} rows/s; {peak.mb:.0f} MB",
        )


class Distant:
    def __len__(self):
        return 10**6

    def __getitem__(self, rows):
        time.sleep(0.05)
        return np.zeros((len(rows), 784), np.uint8)


def hiding():
    small, large = np.ones((60_000, 784), np.uint8), np.ones((3000, 224, 224, 3), np.uint8)
    for name, rows, seconds, steps in (
        ("100 kB batches, 5 ms step", small, 0.005, 600),
        ("19 MB batches, 10 ms step", large, 0.01, 300),
        ("storage with 50 ms of latency, 60 ms step", Distant(), 0.06, 100),
    ):
        drain(jaxload.step_iter(KEY, rows, 128, num_steps=64))
        start, batches = time.perf_counter(), jaxload.step_iter(KEY, rows, 128, num_steps=steps)
        for _ in batches:
            time.sleep(seconds)  # as when an accelerator computes
        yield (
            f"Waiting, first batch included: {name}",
            f"{batches.stats.wait_seconds / (time.perf_counter() - start):.1%}",
        )


def soak():
    rows, process = np.ones((10_000, 8), np.float32), psutil.Process()
    endless = jaxload.step_iter(KEY, rows, 8)

    def abandon(count):
        for epoch in range(count):
            next(jaxload.epoch_iter(KEY, rows, 8, epoch=epoch))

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


PARTS = permutations, first_batches, shards, ten_times, hiding, soak
