"""Files, with a warm page cache and no step."""

import json
import os

import datasets
import grain
import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import tensorflow as tf
import torch
from nvidia import dali
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images
from spdl.pipeline import PipelineBuilder

import jaxload
from bench.harness import DATA, KEY, drain, figure, loop, prepared, race


def ours(source, size):
    """The source is made on first use, so that the first batch's time includes indexing it."""
    made = []

    def epoch(number):
        made[:] = made or [source()]
        return jaxload.epoch_iter(KEY, made[0], size, epoch=number)

    return epoch


class Indexed(torch.utils.data.Dataset):
    def __init__(self, read, n):
        self.read, self.n = read, n

    def __len__(self):
        return self.n

    def __getitem__(self, index):
        return self.read(index)


def row_loaders(read, n, size, with_torch=True):
    def with_grain(threads):
        def epoch(number):
            batches = grain.MapDataset.source(Indexed(read, n)).shuffle(number).batch(size)
            return batches.to_iter_dataset(grain.ReadOptions(threads, 2 * threads))

        return epoch

    loaders = {f"Grain|{threads}": with_grain(threads) for threads in (0, 2)}
    for workers in (0, 2) if with_torch else ():
        options = {"multiprocessing_context": "fork", "persistent_workers": True} if workers else {}
        loader = torch.utils.data.DataLoader(Indexed(read, n), size, True, num_workers=workers, **options)
        loaders[f"PyTorch|{workers}"] = lambda _, loader=loader: loader
    return loaders


def dali_loaders(graph, n, size):
    def loader(threads):
        pipeline = dali.pipeline_def(graph)(batch_size=size, num_threads=threads, device_id=None)
        pipeline.build()
        return lambda _: ([np.array(out.as_array()) for out in pipeline.run()] for _ in range(n // size))

    return {f"DALI|{threads}": loader(threads) for threads in (1, 2)}


def npy_files(n=20_480, size=128):
    folder = prepared("npy", lambda to: [np.save(to / f"{i:05}.npy", np.full(768, i, np.float32)) for i in range(n)])
    paths = sorted(map(str, folder.iterdir()))
    with_dali = dali_loaders(lambda: dali.fn.readers.numpy(files=paths, shuffle_after_epoch=True), n, size)

    def floor(epoch):
        for (rows,) in loop((np.arange(n),), size, epoch):
            batch, header = np.empty((size, 768), np.float32), bytearray(128)
            for row, out in zip(rows.tolist(), batch):
                descriptor = os.open(paths[row], os.O_RDONLY)
                os.readv(descriptor, (header, out))
                os.close(descriptor)
            yield batch

    loaders = {
        "jaxload": ours(lambda: jaxload.from_npy_files(folder), size),
        **{name: lambda e, loader=loader: (batch[0] for batch in loader(e)) for name, loader in with_dali.items()},
        **row_loaders(lambda row: np.load(paths[row]), n, size),
        "floor: open, read, close": floor,
    }
    return "20,480 `.npy` files of 3 kB, batch 128", n, loaders, lambda batch: np.asarray(batch)[:, 0]


def tokens(length=1025, size=64):
    n = 200_000_000 // length

    def write(to):
        rows = np.random.default_rng(0).integers(0, 50_000, (n, length), np.uint16)
        rows[:, 0], rows[:, 1] = np.divmod(np.arange(n), 50_000)
        rows.tofile(to / "tokens.bin")

    path = prepared("tokens", write) / "tokens.bin"
    memory = np.memmap(path, np.uint16, "r")

    def read(row):
        return memory[row * length : (row + 1) * length].astype(np.int32)

    loaders = {
        "jaxload": ours(lambda: jaxload.windows(jaxload.from_tokens(path, np.uint16), length), size),
        "memmap slices by hand": lambda e: (
            np.stack(list(map(read, rows))) for (rows,) in loop((np.arange(n),), size, e)
        ),
        **row_loaders(read, n, size, with_torch=False),
        "floor: one gather": lambda e: (
            x.astype(np.int32) for (x,) in loop((np.asarray(memory).reshape(n, -1),), size, e)
        ),
    }
    return "1,025-token windows of 400 MB, batch 64", n, loaders, lambda batch: np.asarray(batch)[:, :2] @ [50_000, 1]


def with_datasets(dataset, size):
    return lambda epoch: dataset.shuffle(epoch, keep_in_memory=True).with_format("numpy").iter(size)


def write_parquet(to, n):
    rng = np.random.default_rng(0)
    for start in range(0, n, 10**6):
        columns = {f"x{index}": rng.random(10**6, np.float32) for index in range(16)}
        table = pa.table({"id": np.arange(start, start + 10**6), **columns})
        pq.write_table(table, to / f"{start}.parquet", row_group_size=100_000)


def parquet(n=10**6, size=1024):
    folder = prepared("parquet", lambda to: write_parquet(to, n))
    dataset = datasets.Dataset.from_parquet(str(folder / "0.parquet"), cache_dir=DATA / "datasets")
    table = pq.read_table(folder)
    columns = [column.to_numpy() for column in table.columns]
    loaders = {
        "jaxload": ours(lambda: jaxload.from_parquet(folder), size),
        "Hugging Face datasets": with_datasets(dataset, size),
        "floor: decoded once, then take": lambda e: (dict(zip(table.column_names, x)) for x in loop(columns, size, e)),
    }
    return "Parquet, 10^6 rows × 17 columns, batch 1,024", n, loaders, lambda batch: batch["id"]


def write_jsonl(to, n):
    with open(to / "rows.jsonl", "w") as file:
        for index, values in enumerate(np.random.default_rng(0).integers(0, 50_000, (n, 31), np.int32)):
            print(json.dumps({"x": [index, *values.tolist()]}), file=file)


def jsonl(n=200_000, size=256):
    path = prepared("jsonl", lambda to: write_jsonl(to, n)) / "rows.jsonl"
    values = pyarrow.json.read_json(path)["x"].combine_chunks().flatten().to_numpy().reshape(n, 32)
    loaders = {
        "jaxload": ours(lambda: jaxload.from_jsonl(path), size),
        "Hugging Face datasets": with_datasets(
            datasets.Dataset.from_json(str(path), cache_dir=DATA / "datasets"), size
        ),
        "floor: parsed once, then take": lambda epoch: ({"x": x} for (x,) in loop((values,), size, epoch)),
    }
    return "JSON Lines, 200,000 rows of 32 integers, batch 256", n, loaders, lambda batch: np.asarray(batch["x"])[:, 0]


def lines(n=200_000, size=256):
    path = prepared("jsonl", lambda to: write_jsonl(to, n)) / "rows.jsonl"
    with_tf = tf.data.TextLineDataset(str(path)).shuffle(10_000).batch(size).prefetch(2)
    loaders = {
        "jaxload": lambda epoch: jaxload.stream_iter(KEY, path, size, epoch=epoch),
        "jaxload from_lines": ours(lambda: jaxload.from_lines(path), size),
        "tf.data": lambda _: with_tf.as_numpy_iterator(),
    }
    return "The same file as lines, `stream_iter`", n, loaders, lambda batch: [json.loads(x)["x"][0] for x in batch]


def images(n=1024, size=64):
    def write(to):
        photos, rng = load_sample_images().images, np.random.default_rng(0)
        for index in range(n):
            top, left = rng.integers(0, [52, 140])
            (to / f"{index:04}").mkdir(exist_ok=True)  # a class each, so that labels tell the rows apart
            Image.fromarray(photos[index % 2][top : top + 375, left : left + 500]).save(
                to / f"{index:04}/a.jpg", quality=90
            )

    folder = prepared("images", write)
    paths = sorted(map(str, folder.glob("*/a.jpg")))

    def read(row):
        image = Image.open(paths[row])
        image.draft("RGB", (224, 224))
        return np.array(ImageOps.fit(image, (224, 224), Image.BILINEAR)), row

    def tf_read(path, row):
        image = tf.io.decode_and_crop_jpeg(tf.io.read_file(path), [0, 62, 375, 375], channels=3)
        return tf.cast(tf.image.resize(image, (224, 224)), tf.uint8), row

    def dali_graph():
        data, label = dali.fn.readers.file(files=paths, shuffle_after_epoch=True)
        image = dali.fn.resize(dali.fn.decoders.image(data, device="cpu"), resize_shorter=224)
        return dali.fn.crop(image, crop=(224, 224)), label

    def with_spdl(epoch):
        rows = PipelineBuilder().add_source(np.random.default_rng(epoch).permutation(n).tolist())
        batches = rows.pipe(read, concurrency=2).aggregate(size).pipe(lambda x: [np.stack(leaf) for leaf in zip(*x)])
        pipeline = batches.add_sink(2).build(num_threads=3)
        with pipeline.auto_stop():
            yield from pipeline

    def pairs(loader):
        return lambda epoch: ((batch["image"], batch["label"]) for batch in loader(epoch))

    with_tf = tf.data.Dataset.from_tensor_slices((paths, np.arange(n))).shuffle(n).map(tf_read, tf.data.AUTOTUNE)
    loaders = {
        "jaxload": pairs(ours(lambda: jaxload.from_images(folder, (224, 224)), size)),
        "jaxload through cache": pairs(
            ours(lambda: jaxload.cache(jaxload.from_images(folder, (224, 224)), DATA / "cache"), size)
        ),
        "tf.data, no antialiasing": lambda _: with_tf.batch(size).prefetch(2).as_numpy_iterator(),
        "SPDL": with_spdl,
        **row_loaders(read, n, size),
        **dali_loaders(dali_graph, n, size),
    }
    return "500×375 JPEG to 224×224, batch 64", n, loaders, lambda batch: batch[1]


def run(only=None):
    datasets.disable_progress_bars()
    for workload in npy_files, tokens, parquet, jsonl, lines, images:
        if only in (None, workload.__name__):
            name, n, loaders, ids = workload()
            times, firsts, peaks = race(loaders, ids, n, drain)
            for loader, seconds in times.items():
                yield {
                    "workload": name if loader == "jaxload" else "",
                    "loader": loader,
                    "rows/s": figure(n / seconds),
                    "jaxload ×": "" if loader == "jaxload" else f"{seconds / times['jaxload']:.2f}",
                    "first batch, s": f"{firsts[loader]:.2f}",
                    "peak MB": f"{peaks[loader]:.0f}",
                }
