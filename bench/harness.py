"""Timing contestants against each other."""

import contextlib
import ctypes
import gc
import os
import shutil
import statistics
import tempfile
import threading
import time
from pathlib import Path

import jax
import numpy as np
import psutil

import jaxload

KEY = jax.random.key(0)
TURNS = 15  # many short ones, since a shared machine's speed drifts
DATA = Path(os.environ.get("JAXLOAD_BENCH_DATA", Path(tempfile.gettempdir(), "jaxload-bench")))


@jax.jit
def step(batch):
    """The trivial step: it touches every row of every leaf."""
    return sum(leaf.reshape(len(leaf), -1)[:, 0].sum() for leaf in jax.tree.leaves(batch))


_taken = []


@contextlib.contextmanager
def real_steps():
    """Make each step also wait 1 ms, as for an accelerator. This gives a list that holds the count of steps."""
    _taken.append(0)
    try:
        yield _taken
    finally:
        _taken.clear()


def train(batches, step=step):
    result = None
    for batch in batches:
        result = step(batch)
        if _taken:
            _taken[0] += 1
            time.sleep(1e-3)
    jax.block_until_ready(result)


def drain(batches):
    train(batches, lambda batch: batch)


def loop(data, size, epoch):
    """The loop by hand."""
    order = np.random.default_rng(epoch).permutation(len(data[0]))
    for start in range(0, len(order), size):
        rows = order[start : start + size]
        yield tuple([leaf[rows] for leaf in data])


def medians(runs, seconds=1.5, least=3):
    """Seconds for each `run(epoch)`. They take turns; of names that differ only after a "|", the best counts."""
    times = {name: [] for name in runs}
    for share in np.arange(1, TURNS + 1) / TURNS:
        for name, run in runs.items():
            taken = times[name]
            total = sum(taken)
            while total < seconds * share or (len(taken) < least * share and total < 20):
                start = time.perf_counter()
                run(1 + len(taken))
                taken.append(time.perf_counter() - start)
                total += taken[-1]
    best = {}
    for name, values in times.items():
        short = name.partition("|")[0]
        best[short] = min(best.get(short, np.inf), statistics.median(values))
    return best


class Peak:
    """The most memory, in MB, that this process gains meanwhile. Mapped files are the system's to reclaim."""

    def __enter__(self):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        self.process, self.done = psutil.Process(), threading.Event()
        self.start = self.most = self.now()
        self.thread = threading.Thread(target=self.watch)
        self.thread.start()
        return self

    def now(self):
        memory = self.process.memory_info()
        return (memory.rss - memory.shared) / 1e6

    def watch(self):
        while not self.done.wait(0.002):
            self.most = max(self.most, self.now())

    def __exit__(self, *_):
        self.done.set()
        self.thread.join()
        self.mb = max(self.most, self.now()) - self.start


def race(loaders, ids=None, n=None, consume=train, beside=None):
    """Median seconds for an epoch of each loader; and, from a first one, seconds to a batch and peak MB.

    `ids(batch)` tells a batch's rows, of which each loader must deliver `range(n)`. Runs `beside` them take turns too.
    """
    firsts, peaks = {}, {}
    for name, loader in loaders.items():
        jax.clear_caches()
        seen = []
        with Peak() as peak:
            start = time.perf_counter()
            for batch in loader(0):
                firsts.setdefault(name.partition("|")[0], time.perf_counter() - start)
                consume([batch])
                seen.append(np.array(ids(batch), np.int32).ravel() if ids else None)
        peaks.setdefault(name.partition("|")[0], peak.mb)
        if ids:
            np.testing.assert_array_equal(np.sort(np.concatenate(seen)), np.arange(n), f"{name} lost or repeated rows")
        if time.perf_counter() - start < 5:
            consume(loader(0))  # so that the step, too, has seen every shape
    runs = {name: lambda epoch, loader=loader: consume(loader(epoch)) for name, loader in loaders.items()}
    return medians(runs | (beside or {})), firsts, peaks


def contest(workload, n, loaders, ids, consume=drain):
    """A table's rows for loaders of `n` rows. The one named "jaxload" comes first."""
    times, firsts, peaks = race(loaders, ids, n, consume)
    for loader, seconds in times.items():
        yield {
            "workload": workload if loader == "jaxload" else "",
            "loader": loader,
            "rows/s": figure(n / seconds),
            "jaxload ×": "" if loader == "jaxload" else f"{seconds / times['jaxload']:.2f}",
            "first batch, s": f"{firsts[loader]:.2f}",
            "peak MB": f"{peaks[loader]:.0f}",
        }


def ours(source, size, **options):
    """The source is made on first use, so that the first batch's time includes indexing it."""
    made = []

    def epoch(number):
        made[:] = made or [source()]
        return jaxload.epoch_iter(KEY, made[0], size, epoch=number, **options)

    return epoch


def fresh_index():
    """A folder with no index in it."""
    shutil.rmtree(DATA / "indexes", ignore_errors=True)
    return DATA / "indexes"


def timed(runs, **options):
    """`medians`, after one run of each to warm up."""
    for run in runs.values():
        run(0)
    return medians(runs, **options)


def figure(value):
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def prepared(name, write):
    """A folder of benchmark data, written once."""
    folder = DATA / name
    if not folder.exists():
        partial = DATA / f"{name}.partial"
        partial.mkdir(parents=True, exist_ok=True)
        write(partial)
        partial.rename(folder)
    return folder
