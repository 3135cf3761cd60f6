"""Arrays in memory."""

import gzip
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax_dataloader
import numpy as np
import tensorflow as tf
import torch

import jaxload
from bench import peers
from bench.harness import KEY, figure, loop, race

LIBRARIES = ("Grain, best", "tf.data, usual", "tf.data, best", "PyTorch, best", "jax-dataloader")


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
    "20,000 × 112×112×3 uint8, batch 64": (lambda: noise(20_000, 112, 112, 3), 64),
    "6,000 × 224×224×3 uint8, batch 128": (lambda: noise(6000, 224, 224, 3), 128),
}


def loaders(x, size):
    data, n = (x, np.arange(len(x), dtype=np.int32)), len(x)
    on_device, tensors = jax.block_until_ready(jax.device_put(data)), tuple(map(tf.constant, data))

    def take(rows):
        rows = np.asarray(rows)
        return data[0][rows], data[1][rows]

    def with_tf(threads):
        indices = tf.data.Dataset.range(n).shuffle(n).batch(size)
        batches = indices.map(lambda rows: tuple(tf.gather(leaf, rows) for leaf in tensors), threads)
        return lambda _: batches.prefetch(2).as_numpy_iterator()

    by_row = tf.data.Dataset.from_tensor_slices(tensors).shuffle(n).batch(size).prefetch(2)
    with_torch = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*map(torch.from_numpy, data)), size, True)
    with_jdl = jax_dataloader.DataLoader(jax_dataloader.ArrayDataset(*data), "jax", batch_size=size, shuffle=True)
    return {
        "jaxload, NumPy": lambda epoch: jaxload.epoch_iter(KEY, data, size, epoch=epoch),
        "jaxload, jax.Array": lambda epoch: jaxload.epoch_iter(KEY, on_device, size, epoch=epoch),
        "NumPy loop": lambda epoch: loop(data, size, epoch),
        "Grain, usual": peers.with_grain(take, n, size, None),
        **{f"Grain, best|{threads}": peers.with_grain(take, n, size, threads, batched=True) for threads in (0, 2)},
        "tf.data, usual": lambda _: by_row.as_numpy_iterator(),
        "tf.data, best|1": with_tf(None),
        "tf.data, best|auto": with_tf(tf.data.AUTOTUNE),
        "PyTorch, usual": lambda _: ([leaf.numpy() for leaf in batch] for batch in with_torch),
        "PyTorch, best": peers.with_torch(take, n, size, 0, batched=True),
        "jax-dataloader": lambda _: with_jdl,
    }


def copying(x, size, cores, memory):
    """The floor: no shuffle, step or allocation. Each core fills one batch over and over, or `memory` bytes of them."""
    table = np.asarray(jaxload.epoch_indices(KEY, len(x), size, epoch=0)[0], np.intp)
    count = max(1, memory // x[:size].nbytes)
    pool, batches = ThreadPoolExecutor(cores), np.ones((cores, count, size, *x.shape[1:]), x.dtype)

    def copy(core):
        for index, rows in enumerate(table[core::cores]):
            x.take(rows, 0, batches[core, index % count], "clip")

    return lambda _: list(pool.map(copy, range(cores)))


def run():
    for name, (make, size) in WORKLOADS.items():
        x = make()
        floors = {
            f"{floor}|{cores}": copying(x, size, cores, memory // cores)
            for floor, memory in (("copying alone", 0), ("copying ahead", 80 * 2**20))
            for cores in (1, 2)
        }
        times, firsts, peaks = race(loaders(x, size), lambda batch: batch[1], len(x), beside=floors)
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
