"""Arrays in memory."""

import functools
import gzip
import os
from pathlib import Path

import grain
import jax
import jax_dataloader
import numpy as np
import tensorflow as tf
import torch

import jaxload
from bench.harness import KEY, figure, loop, race, timed

LIBRARIES = ("Grain", "tf.data", "PyTorch", "jax-dataloader")


def fashion():
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    data = gzip.decompress((folder / "train-images-idx3-ubyte.gz").read_bytes())
    return np.frombuffer(data, np.uint8, offset=16).reshape(-1, 28, 28).copy()


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


WORKLOADS = {
    "Fashion-MNIST, batch 128": (fashion, 128),
    "500,000 × 32 float32, batch 256": (lambda: noise(500_000, 32).astype(np.float32), 256),
    "50,000 × 32×32×3 uint8, batch 256": (lambda: noise(50_000, 32, 32, 3), 256),
    "6,000 × 224×224×3 uint8, batch 128": (lambda: noise(6000, 224, 224, 3), 128),
}


def loaders(x, size):
    data, n = (x, np.arange(len(x), dtype=np.int32)), len(x)
    on_device, tensors = jax.block_until_ready(jax.device_put(data)), tuple(map(tf.constant, data))

    def take(rows):
        rows = np.asarray(rows)
        return data[0][rows], data[1][rows]

    def with_grain(threads):
        def epoch(number):
            batches = grain.MapDataset.range(n).shuffle(number).batch(size).map(take)
            return batches.to_iter_dataset(grain.ReadOptions(threads, 2 * threads))

        return epoch

    def with_tf(threads):
        indices = tf.data.Dataset.range(n).shuffle(n).batch(size)
        batches = indices.map(lambda rows: tuple(tf.gather(leaf, rows) for leaf in tensors), threads)
        return lambda _: batches.prefetch(2).as_numpy_iterator()

    class Batched(torch.utils.data.Dataset):
        __getitem__ = staticmethod(take)

    sampler = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(range(n)), size, False)
    with_torch = torch.utils.data.DataLoader(Batched(), None, sampler=sampler, collate_fn=lambda batch: batch)
    with_jdl = jax_dataloader.DataLoader(jax_dataloader.ArrayDataset(*data), "jax", batch_size=size, shuffle=True)
    return {
        "jaxload, NumPy": lambda epoch: jaxload.epoch_iter(KEY, data, size, epoch=epoch),
        "jaxload, jax.Array": lambda epoch: jaxload.epoch_iter(KEY, on_device, size, epoch=epoch),
        "NumPy loop": lambda epoch: loop(data, size, epoch),
        "Grain|0": with_grain(0),
        "Grain|2": with_grain(2),
        "tf.data|1": with_tf(None),
        "tf.data|auto": with_tf(tf.data.AUTOTUNE),
        "PyTorch": lambda _: with_torch,
        "jax-dataloader": lambda _: with_jdl,
    }


def copy(x, table, _):
    """The floor for one core: no shuffle, step or allocation."""
    table = np.asarray(table, np.intp)
    batch = x[table[0]]
    for rows in table:
        x.take(rows, 0, batch, "clip")


def run():
    for name, (make, size) in WORKLOADS.items():
        x = make()
        times, firsts, peaks = race(loaders(x, size), lambda batch: batch[1], len(x))
        times |= timed(
            {"copying alone": functools.partial(copy, x, jaxload.epoch_indices(KEY, len(x), size, epoch=0)[0])}
        )
        ours = [times["jaxload, NumPy"], times["jaxload, jax.Array"]]
        best = min(times[library] for library in LIBRARIES)
        yield {
            "workload": name,
            **{loader: figure(seconds / -(-len(x) // size) * 1e6) for loader, seconds in times.items()},
            "× fastest library": " / ".join(f"{best / seconds:.1f}" for seconds in ours),
            "× loop": " / ".join(f"{times['NumPy loop'] / seconds:.1f}" for seconds in ours),
            "first batch, s": f"{max(firsts['jaxload, NumPy'], firsts['jaxload, jax.Array']):.2f}",
            "peak MB": f"{max(peaks['jaxload, NumPy'], peaks['jaxload, jax.Array']):.0f}",
        }
