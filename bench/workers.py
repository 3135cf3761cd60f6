"""Rows of Python code, with no step."""

import jaxload
from bench.harness import contest, ours
from bench.peers import with_grain_workers, with_torch
from bench.rows import Quick, Slow


def through_workers(name, dataset, size):
    n, read = len(dataset), dataset.__getitem__
    loaders = {
        "jaxload": ours(lambda: jaxload.from_rows(dataset), size, workers=2),
        "jaxload, no workers": ours(lambda: jaxload.from_rows(dataset), size),
        "PyTorch, 2 workers": with_torch(read, n, size, 2),
        "PyTorch, no workers": with_torch(read, n, size, 0),
        "Grain, 2 workers": with_grain_workers(read, n, size, 2),
    }
    return contest(name, n, loaders, lambda batch: batch[1])


def slow():
    return through_workers("Pure Python, 0.5 ms a row, `workers=2`", Slow(8192), 64)


def quick():
    return through_workers("Quick rows of 150 kB, `workers=2`", Quick(16_384), 64)


PARTS = slow, quick
