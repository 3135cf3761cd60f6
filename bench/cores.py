"""What would hold back a host with many cores: the workers' costs, and the time that each path holds the GIL."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import jaxload
from bench import data
from bench.harness import KEY, drain, fresh_index, medians
from bench.rows import Lookup, Quick


def starts():
    for name, dataset in ("little data", Quick(64)), ("a 400 MB array", Lookup(np.ones((10**5, 1000), np.float32))):
        source, waits = jaxload.from_rows(dataset), []
        for epoch in range(6):
            start = time.perf_counter()
            with jaxload.epoch_iter(KEY, source, 32, epoch=epoch, workers=2) as batches:
                next(batches)
                waits.append(time.perf_counter() - start)
        yield f"First batch of a later epoch, a dataset with {name}", f"{np.median(waits[1:]) * 1e3:.0f} ms"


def memory():
    source = jaxload.from_rows(Lookup(np.ones((10**5, 1000), np.float32)))
    with jaxload.step_iter(KEY, source, 256, workers=4) as batches:
        drain(next(batches) for _ in range(4000))
        sizes = sorted(child.memory_full_info().uss / 1e6 for child in psutil.Process().children())[-4:]
    yield "Private memory of each of 4 workers that read that array", f"{sizes[0]:.0f} to {sizes[-1]:.0f} MB"


def indexing():
    for name, read, folder in (
        ("120,000 tar samples", jaxload.from_tar, data.tars(120_000)),
        ("200,000 TFRecords", jaxload.from_tfrecord, data.tfrecords(200_000)),
    ):
        runs = {str(n): lambda _, n=n, read=read, at=folder: read(at, index=fresh_index(), workers=n) for n in (0, 2)}
        alone, shared = medians(runs).values()
        yield f"Indexing {name}", f"{alone:.1f} s; {shared:.1f} s with 2 workers that are running"


def crop(rng, example):
    return jaxload.image.random_resized_crop(rng, example["image"], (224, 224))


PATHS = {
    "random crops, 500×375": lambda: (
        jaxload.from_images(data.photos(500, 375, 1536), decode=False),
        {"host_transform": crop},
    ),
    "random crops, 1280×960": lambda: (
        jaxload.from_images(data.photos(1280, 960, 768), decode=False),
        {"host_transform": crop},
    ),
    "arrays, rows of 150 kB": lambda: (np.ones((4000, 150_528), np.uint8), {}),
    "token windows": lambda: (jaxload.windows(jaxload.from_tokens(data.tokens(195_000), np.uint16), 1025), {}),
    "Parquet, `BlockShuffle`": lambda: (
        jaxload.from_parquet(data.parquet(4 * 10**7)),
        {"shuffle": jaxload.BlockShuffle(100_000, 2)},
    ),
    "tar, samples of 3 kB": lambda: (jaxload.from_tar(data.tars(120_000)), {}),
    "the parent of workers, rows of 150 kB": lambda: (jaxload.from_rows(Quick(10**5)), {"workers": 1}),
}


def gil(seconds=3, rate=200):
    """py-spy samples a process that reads on one thread, and keeps the samples in which it holds the GIL."""
    for name in PATHS:
        with tempfile.NamedTemporaryFile("r") as samples:
            spy = [
                Path(sys.executable).with_name("py-spy"),
                "record",
                "--gil",
                "--nonblocking",
                "-f",
                "raw",
                "-r",
                str(rate),
            ]
            command = [*spy, "-o", samples.name, "--", sys.executable, "-m", "bench.cores", name, str(seconds)]
            subprocess.run(command, capture_output=True)
            held = sum(int(line.split()[-1]) for line in samples if "measured" in line)
        yield f"Time with the GIL held: {name}", f"{held / rate / seconds:.0%}"


def measured(batches, seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        next(batches)


PARTS = starts, memory, indexing, gil

if __name__ == "__main__":
    rows, options = PATHS[sys.argv[1]]()
    size = 1024 if "shuffle" in options else 64
    next(
        endless := jaxload.step_iter(
            KEY, rows, size, prefetch=None if "workers" not in options else 0, threads=0, **options
        )
    )
    measured(endless, float(sys.argv[2]))
