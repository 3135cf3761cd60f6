"""Files, with a warm page cache and no step."""

import json
import os

import datasets
import numpy as np
import tensorflow as tf
from nvidia import dali

import jaxload
from bench import data
from bench.harness import DATA, KEY, contest, fresh_index, loop, ours, prepared
from bench.peers import with_dali, with_grain, with_torch

datasets.disable_progress_bars()


def npy_files(n=20_480, size=128):
    folder = prepared("npy", lambda to: [np.save(to / f"{i:05}.npy", np.full(768, i, np.float32)) for i in range(n)])
    paths = sorted(map(str, folder.iterdir()))

    def read(row):
        return np.load(paths[row])

    def by_dali(threads):
        loader = with_dali(lambda: dali.fn.readers.numpy(files=paths, shuffle_after_epoch=True), n, size, threads)
        return lambda epoch: (batch[0] for batch in loader(epoch))

    def by_hand(epoch):
        for (rows,) in loop((np.arange(n),), size, epoch):
            batch, header = np.empty((size, 768), np.float32), bytearray(128)
            for row, out in zip(rows.tolist(), batch):
                descriptor = os.open(paths[row], os.O_RDONLY)
                os.readv(descriptor, (header, out))
                os.close(descriptor)
            yield batch

    loaders = {
        "jaxload": ours(lambda: jaxload.from_npy_files(folder), size),
        **{f"DALI|{threads}": by_dali(threads) for threads in (1, 2)},
        "Grain, usual": with_grain(read, n, size, None),
        "Grain, best: no threads": with_grain(read, n, size, 0),
        "PyTorch, 2 workers": with_torch(read, n, size, 2),
        "by hand: open, read, close": by_hand,
    }
    return contest("20,480 `.npy` files of 3 kB", n, loaders, lambda batch: np.asarray(batch)[:, 0])


def tokens(n=195_000, size=64):
    path = data.tokens(n)
    table = np.asarray(np.memmap(path, np.uint16, "r")).reshape(n, -1)

    def read(rows):
        return table[rows].astype(np.int32)

    loaders = {
        "jaxload": ours(lambda: jaxload.windows(jaxload.from_tokens(path, np.uint16), 1025), size),
        "Grain, usual": with_grain(read, n, size, None),
        "Grain, best: batched reads": with_grain(read, n, size, 0, batched=True),
        "PyTorch, usual": with_torch(read, n, size, 0),
        "PyTorch, best: batched reads": with_torch(read, n, size, 0, batched=True),
        "by hand: one gather": lambda epoch: (read(rows) for (rows,) in loop((np.arange(n),), size, epoch)),
    }
    return contest("1,025-token windows of 400 MB", n, loaders, lambda batch: np.asarray(batch)[:, :2] @ [50_000, 1])


def with_datasets(dataset, size, columns):
    def best(epoch):
        return (dict(zip(columns, batch)) for batch in loop(list(columns.values()), size, epoch))

    return {
        "Hugging Face, usual: `shuffle`, `iter`": lambda epoch: (
            dataset.shuffle(epoch, keep_in_memory=True).with_format("numpy").iter(size)
        ),
        "Hugging Face, best: its columns in NumPy, gathered by hand": best,
    }


def parquet(n=10**6, size=1024):
    (path,) = data.parquet(n).iterdir()
    dataset = datasets.Dataset.from_parquet(str(path), cache_dir=DATA / "datasets")
    loaders = {
        "jaxload": ours(lambda: jaxload.from_parquet(path, index=fresh_index()), size),
        **with_datasets(dataset, size, {name: dataset.data[name].to_numpy() for name in dataset.column_names}),
    }
    return contest("Parquet, 10^6 rows of 17 columns", n, loaders, lambda batch: batch["id"])


def jsonl(n=200_000, size=256):
    path = data.jsonl(n)
    dataset = datasets.Dataset.from_json(str(path), cache_dir=DATA / "datasets")
    values = dataset.data["x"].combine_chunks().flatten().to_numpy().reshape(n, 32)
    loaders = {
        "jaxload": ours(lambda: jaxload.from_jsonl(path, index=fresh_index()), size),
        **with_datasets(dataset, size, {"x": values}),
    }
    return contest("JSON Lines, 200,000 rows of 32 integers", n, loaders, lambda batch: np.asarray(batch["x"])[:, 0])


def lines(n=200_000, size=256):
    path = data.jsonl(n)
    with_tf = tf.data.TextLineDataset(str(path)).shuffle(10_000).batch(size).prefetch(2)
    loaders = {
        "jaxload": lambda epoch: jaxload.stream_iter(KEY, path, size, epoch=epoch),
        "jaxload, `from_lines`": ours(lambda: jaxload.from_lines(path, index=fresh_index()), size),
        "tf.data": lambda _: with_tf.as_numpy_iterator(),
    }
    return contest("The same as lines, `stream_iter`", n, loaders, lambda batch: [json.loads(x)["x"][0] for x in batch])


PARTS = npy_files, tokens, parquet, jsonl, lines
