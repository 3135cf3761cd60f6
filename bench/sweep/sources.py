"""Sources and views."""

import functools
import itertools
import json
import os
import random

import datasets
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import zarr
from PIL import Image

import jaxload
from bench.harness import KEY, drain, loop, prepared, train
from bench.sweep.pairs import by_hand, by_ids, ones, through_buffer, versus


class Wrapper:
    def __init__(self, array):
        self.array = array

    def __len__(self):
        return len(self.array)

    def __getitem__(self, rows):
        return self.array[rows]


def in_memory():
    x = ones(100_000, 64)
    yield "a user's source", versus((x,), 128, (Wrapper(x),))
    yield "map_batches", (versus(jaxload.map_batches(x, np.sqrt), 128)[0], by_hand((x,), 128, lambda b: np.sqrt(b[0])))
    yield "split_rows", versus((x[:80_000],), 128, (jaxload.split_rows(KEY, x, [0.8, 0.2])[0],))
    yield "concat of 10", versus((x,), 128, (jaxload.concat(np.split(x, 10)),))
    rows = [(row, 1) for row in x[:20_000]]
    collate = lambda ids: tuple(map(np.array, zip(*(rows[i] for i in ids.tolist()))))  # noqa: E731
    yield "from_rows", (versus(jaxload.from_rows(rows), 128)[0], by_ids(20_000, 128, collate))
    table = pa.table({"a": x[:, 0], "b": x[:, 1]})
    yield "from_arrow", versus((x[:, 0].copy(), x[:, 1].copy()), 128, jaxload.from_arrow(table))
    frame = pd.DataFrame(x[:, :32].copy())
    yield "a DataFrame", versus((frame.to_numpy(),), 128, frame)
    yield "a PyTorch tensor", versus((x,), 128, torch.from_numpy(x))
    tensors = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.arange(100_000))
    subset = torch.utils.data.Subset(tensors, range(80_000))
    for name, dataset in ("a TensorDataset", tensors), ("a dataset of tensors", Wrapper(tensors)), ("a Subset", subset):
        loader = torch.utils.data.DataLoader(dataset, 128, shuffle=True)
        theirs = lambda _, loader=loader: train([x.numpy(), y.numpy()] for x, y in loader)  # noqa: E731
        yield f"{name}, against DataLoader", (versus(jaxload.from_rows(dataset), 128)[0], theirs)
    series = ones(100_000, 8)
    overlapping = np.lib.stride_tricks.sliding_window_view(series, 48, 0).transpose(0, 2, 1)
    yield "overlapping windows", versus((overlapping,), 64, jaxload.windows(series, 48, 1))
    bounds, weights, rng = np.array([0, 30_000, 90_000, 100_000]), [0.5, 0.3, 0.2], np.random.default_rng(0)
    mixed = jaxload.mix(np.split(x, bounds[1:-1]), weights)

    def drawn(_):
        sets = rng.choice(3, (782, 128), p=weights)
        train(x[ids] for ids in rng.integers(bounds[sets], bounds[sets + 1]))

    yield (
        "mix, against draws with replacement",
        (lambda _: train(jaxload.step_iter(KEY, mixed, 128, num_steps=782)), drawn),
    )


def files():
    x, rng = ones(100_000, 64), np.random.default_rng(0)

    def write(to):
        np.save(to / "x.npy", ones(100_000, 256))
        for index in range(200):
            np.save(to / f"part{index}.npy", x[:500])
        with h5py.File(to / "x.h5", "w") as file:
            file["x"] = x[:20_000]
            file["large"] = ones(2000, 10_000)
            images = rng.integers(0, 16, (4000, 64, 64, 3), np.uint8)
            file.create_dataset("by row", data=images, chunks=(1, 64, 64, 3))
            file.create_dataset("gzip", data=images, compression="gzip")
        zarr.create_array(to / "x.zarr", data=rng.random((10_000, 64), np.float32), chunks=(1000, 64))
        (to / "images/class").mkdir(parents=True, exist_ok=True)
        for index in range(20_000):
            Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(to / f"images/class/{index}.png")

    folder = prepared("sweep-stores", write)
    yield "from_npy", versus((np.load(folder / "x.npy", mmap_mode="r"),), 128, (jaxload.from_npy(folder / "x.npy"),))
    parts = [np.load(path, mmap_mode="r").view(np.ndarray) for path in folder.glob("part*")]
    pick = lambda ids: np.array([parts[i // 500][i % 500] for i in ids.tolist()])  # noqa: E731
    in_parts, picked = jaxload.from_npy(folder / "part*"), by_ids(100_000, 128, pick)
    yield "from_npy, 200 parts", (versus(in_parts, 128)[0], picked)
    yield (
        "from_npy, 200 parts, through map_batches",
        (versus(jaxload.map_batches(in_parts, np.asarray), 128)[0], picked),
    )
    mixed = jaxload.map_batches(
        jaxload.mix([jaxload.from_npy(path) for path in list(folder.glob("part*"))[:20]], [1] * 20), np.asarray
    )
    drawn = lambda _: train(map(pick, rng.integers(0, 20 * 500, (782, 128))))  # noqa: E731
    yield (
        "a mix of 20 files, through map_batches",
        (lambda _: train(jaxload.step_iter(KEY, mixed, 128, num_steps=782)), drawn),
    )
    yield "cache", versus((x,), 128, jaxload.cache(x, folder / "cache"))
    file = h5py.File(folder / "x.h5")
    for name, stored in (
        ("h5py", file["x"]),
        ("h5py, rows of 40 kB", file["large"]),
        ("Zarr", zarr.open(folder / "x.zarr")),
    ):
        yield name, (versus(stored, 128)[0], by_ids(stored.shape[0], 128, lambda ids, a=stored: a[np.sort(ids)]))
    by_row, packed = file["by row"], file["gzip"]
    yield (
        "h5py, a chunk for each image",
        (versus(by_row, 64)[0], by_ids(4000, 64, lambda ids: np.stack([by_row[i] for i in ids.tolist()]))),
    )
    yield (
        "h5py, gzip, against reading it whole",
        (versus(packed, 64)[0], lambda epoch: train(loop((packed[:],), 64, epoch))),
    )
    paths = sorted(map(str, (folder / "images/class").iterdir()))

    def contents(row):
        with open(paths[row], "rb") as stream:
            return stream.read()

    read = by_ids(20_000, 64, lambda ids: list(map(contents, ids)), drain)
    yield "from_files", (versus(jaxload.from_files(paths), 64, consume=drain)[0], read)
    decode = by_ids(20_000, 64, lambda ids: np.stack([np.asarray(Image.open(paths[i]).convert("RGB")) for i in ids]))
    yield "from_images, 32×32 PNG", (versus(jaxload.from_images(folder / "images", (32, 32)), 64)[0], decode)

    def cold(load):
        with open(folder / "x.npy", "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return load(folder / "x.npy")

    yield (
        "from_npy, cold page cache",
        (
            lambda epoch: train(jaxload.epoch_iter(KEY, cold(jaxload.from_npy), 128, epoch=epoch)),
            lambda epoch: train(loop((cold(functools.partial(np.load, mmap_mode="r")),), 128, epoch)),
        ),
    )


def text():
    lengths = np.random.default_rng(0).integers(1, 129, 30_000)
    texts = np.fromiter((np.ones(length, np.int32) for length in lengths), object)

    def pad(batch):
        padded = np.zeros((len(batch[0]), 128), np.int32)
        for out, text in zip(padded, batch[0]):
            out[: len(text)] = text
        return padded

    yield "Buckets", (versus(texts, 64, shuffle=jaxload.Buckets(lengths, [32, 64, 128]))[0], by_hand((texts,), 64, pad))
    lines = [f"line {row} " * (1 + length // 8) for row, length in enumerate(lengths)]
    table = pa.table({"tokens": list(texts), "text": lines})

    def write(to):
        (to / "lines.txt").write_text("\n".join(lines * 4))
        (to / "rows.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
        pq.write_table(table, to / "rows.parquet", row_group_size=3000)

    def taken(table):
        return by_ids(30_000, 64, lambda ids: [column.to_numpy() for column in table.take(ids).columns], drain)

    def listed(rows, size):
        random.shuffle(rows)
        drain(rows[at : at + size] for at in range(0, len(rows), size))

    def opened(source, name, size):
        return lambda epoch: drain(jaxload.epoch_iter(KEY, source(folder / name), size, epoch=epoch))

    folder = prepared("sweep-text", write)
    yield "from_arrow, ragged and text", (versus(jaxload.from_arrow(table), 64, consume=drain)[0], taken(table))
    large = prepared(
        "sweep-mapped", lambda to: datasets.Dataset(pa.concat_tables([table] * 40)).save_to_disk(to / "set")
    )
    mapped = datasets.load_from_disk(large / "set").with_format("arrow")
    source, rng = jaxload.from_arrow(mapped), np.random.default_rng(0)
    yield (
        "from_arrow, a mapped Hugging Face dataset, against its own reads",
        (
            lambda _: drain(jaxload.step_iter(KEY, source, 64, num_steps=400)),
            lambda _: drain(
                [x.to_numpy() for x in mapped[ids].columns] for ids in rng.integers(len(mapped), size=(400, 64))
            ),
        ),
    )
    whole = lambda epoch: taken(pq.read_table(folder / "rows.parquet").combine_chunks())(epoch)  # noqa: E731
    yield (
        "from_parquet, ragged and text, opened and read once",
        (opened(jaxload.from_parquet, "rows.parquet", 64), whole),
    )
    whole = lambda _: listed(list(map(json.loads, (folder / "rows.jsonl").read_text().split("\n"))), 64)  # noqa: E731
    yield "from_jsonl, opened and read once", (opened(jaxload.from_jsonl, "rows.jsonl", 64), whole)
    chats = ({"messages": [{"role": "user", "content": line * 5}] * (2 + row % 6)} for row, line in enumerate(lines))
    chat = prepared("sweep-chat", lambda to: (to / "a.jsonl").write_text("\n".join(map(json.dumps, chats)))) / "a.jsonl"
    whole = lambda _: listed(list(map(json.loads, chat.read_text().split("\n"))), 64)  # noqa: E731
    yield "from_jsonl, chat messages, opened and read once", (opened(jaxload.from_jsonl, chat, 64), whole)
    whole = lambda _: listed((folder / "lines.txt").read_text().split("\n"), 32)  # noqa: E731
    yield "from_lines, opened and read once", (opened(jaxload.from_lines, "lines.txt", 32), whole)
    yield "stream_iter, batch 32", (lambda e: drain(jaxload.stream_iter(KEY, folder / "lines.txt", 32, epoch=e)), whole)

    def read(_):
        return ({"x": np.full(64, row, np.float32), "y": row} for row in range(50_000))

    def streamed(_):
        rows = through_buffer(read(None), 10_000)
        batches = iter(lambda: list(itertools.islice(rows, 128)), [])
        train({name: np.array([row[name] for row in batch]) for name in "xy"} for batch in batches)

    yield (
        "stream_iter, a user's reader",
        (lambda e: train(jaxload.stream_iter(KEY, folder / "lines.txt", 128, epoch=e, read=read)), streamed),
    )
