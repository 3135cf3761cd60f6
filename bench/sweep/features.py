"""Views, transforms and formats, each on a small and a large input where size matters."""

import io
import mmap

import google_crc32c
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from PIL import Image

import jaxload
from bench import data
from bench.harness import KEY, drain, fresh_index, loop, prepared, train
from bench.sweep.pairs import by_hand, by_ids, ones, versus


class Table(jaxload.Source):
    thread_safe = True

    def __init__(self, array):
        self.array = array

    def __len__(self):
        return len(self.array)

    def take(self, rows):
        return self.array[rows]


def features():
    x, rng = ones(100_000, 64), np.random.default_rng(0)
    for name, array in ("small rows", x), ("rows of 40 kB", ones(5000, 10_000)):
        yield f"a `Source` subclass, {name}", versus((array,), 128, Table(array))
        rows = array[:20_000]
        each = by_hand((rows,), 128, lambda batch: np.stack([row * 2 for row in batch[0]]))
        yield f"map_rows, {name}", (versus(jaxload.map_rows(rows, lambda row: row * 2), 128)[0], each)
    yield "where", versus((x[::2],), 128, jaxload.where(x, lambda batch: np.arange(len(batch)) % 2 == 0))
    yield "max_bad_rows", (versus(x, 128, max_bad_rows=5)[0], by_hand((x,), 128, lambda b: (b, np.ones(128, bool))))
    mixup = jax.jit(
        lambda key, batch, step: batch + jax.random.uniform(jax.random.fold_in(key, step)) * jnp.roll(batch, 1, 0)
    )
    yield (
        "batch_transform",
        (
            versus(x, 128, batch_transform=mixup)[0],
            lambda e: train(mixup(KEY, b, i) for i, (b,) in enumerate(loop((x,), 128, e))),
        ),
    )
    ramp = {0: 64, 500: 128}
    yield (
        "a batch schedule",
        (
            lambda _: train(jaxload.step_iter(KEY, x, ramp, num_steps=1030)),
            lambda e: train(
                x[ids]
                for ids in np.split(
                    np.random.default_rng(e).permutation(len(x))[:99_840], np.cumsum([64] * 500 + [128] * 529)
                )
            ),
        ),
    )
    sets = dict(zip("abc", np.split(x, [30_000, 90_000])))
    named = jaxload.mix(sets, {0: {"a": 1}, 20_000: {"a": 2, "b": 5, "c": 1}})
    drawn = lambda _: train(x[ids] for ids in rng.integers(0, len(x), (782, 128)))  # noqa: E731
    yield (
        "a named mix, against draws with replacement",
        (lambda _: train(jaxload.step_iter(KEY, named, 128, num_steps=782)), drawn),
    )
    starts = np.flatnonzero(np.arange(len(x)) % 100 <= 92)
    episodes = jaxload.windows(x, 8, 1, groups=np.arange(len(x)) // 100)
    yield (
        "windows in episodes",
        (versus(episodes, 64)[0], by_ids(len(starts), 64, lambda ids: x[starts[ids, None] + np.arange(8)])),
    )
    documents = np.fromiter((np.ones(size, np.int32) for size in rng.integers(1, 1025, 30_000)), object)

    def padded(batch):
        result = np.zeros((len(batch[0]), 1024), np.int32)
        for out, row in zip(result, batch[0]):
            out[: len(row)] = row
        return result

    yield "pad", (versus(jaxload.pad(documents, 1024), 32)[0], by_hand((documents,), 32, padded))
    cached = jaxload.cache(documents, prepared("sweep-documents", lambda _: None))
    sizes = list(map(len, documents))
    flat, ids = np.concatenate(documents).astype(np.uint16), np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    tables = [each[: len(each) // 1024 * 1024].reshape(-1, 1024) for each in (flat, ids)]

    def numbered(batch):
        segments, places = batch[1] - batch[1][:, :1] + 1, np.arange(1024, dtype=np.int32)
        begins = np.maximum.accumulate(np.where(np.diff(segments, prepend=0) > 0, places, 0), axis=1)
        return batch[0].astype(np.int32), segments, places - begins

    yield "concat_split of a cache", (versus(jaxload.concat_split(cached, 1024), 16)[0], by_hand(tables, 16, numbered))
    books = np.fromiter(np.ones((len(flat) // 200_000, 200_000), np.int32), object)
    shelf = jaxload.subset(jaxload.cache(books, prepared("sweep-books", lambda _: None)), range(len(books)))
    for name, rows in {
        "concat_split of a subset of long documents": jaxload.concat_split(shelf, 1024),
        "pack of long documents": jaxload.pack(shelf, 1024, split=True),
    }.items():
        yield name, (versus(rows, 16)[0], by_hand([each[: len(rows)] for each in tables], 16, numbered))
    for name, side, n in ("32×32", 32, 5000), ("256×256", 256, 1000):
        Image.open(data.photos(500, 375, 1536) / "0000/a.jpg").resize((side, side)).save(file := io.BytesIO(), "JPEG")
        encoded = np.full(n, file.getvalue(), object)
        decoded = by_hand((encoded,), 64, lambda batch: np.stack([Image.open(io.BytesIO(each)) for each in batch[0]]))
        yield f"image.decode, {name} JPEG", (versus(jaxload.map_rows(encoded, jaxload.image.decode), 64)[0], decoded)


def formats():
    def once(reader, path, size=64):
        return lambda epoch: train(jaxload.epoch_iter(KEY, reader(path, index=fresh_index()), size, epoch=epoch))

    def gaps_and_labels(frame):
        return frame.mask(frame < 0.1).assign(label=np.resize(["red", "green, dark", "blue"], len(frame)))

    def one_leaf(batch):
        return np.stack([leaf for leaf in batch.values() if leaf.dtype != object], axis=1, dtype=np.float32)

    def numbers_of(path, **options):
        return jaxload.map_batches(jaxload.from_csv(path, **options), one_leaf)

    def csv(name, frame):
        return prepared(f"sweep-{name}", lambda to: frame().to_csv(to / "a.csv", index=False)) / "a.csv"

    path = csv("csv", lambda: pd.DataFrame(data.columns(0, 20_000)))

    def with_pandas(epoch):
        train(loop([column.to_numpy() for _, column in pd.read_csv(path).items()], 64, epoch))

    yield "from_csv, 20,000 rows, opened and read once", (once(jaxload.from_csv, path), with_pandas)

    def by_columns(path, **options):
        table = jaxload.from_csv(path, **options)
        return [table[name] for name in table.spec]

    yield "from_csv, 20,000 rows, as a list of its columns", (once(by_columns, path), with_pandas)
    pixels = np.random.default_rng(0).integers(0, 256, (20_000, 785), np.uint8)
    for name, file in {
        "gaps and quotes": csv("gaps", lambda: gaps_and_labels(pd.DataFrame(data.columns(0, 100_000)))),
        "785 columns": csv("wide", lambda: pd.DataFrame(pixels).add_prefix("p")),
    }.items():

        def as_matrix(epoch, file=file):
            train(loop([pd.read_csv(file).select_dtypes("number").to_numpy(np.float32)], 64, epoch))

        yield f"from_csv, {name}, opened and read once", (once(numbers_of, file), as_matrix)

    table = data.parquet(10**6)

    first = next(iter(jaxload.from_parquet(table).spec))
    yield (
        "where, by one column of Parquet",
        (
            lambda _: jaxload.where(jaxload.from_parquet(table), lambda batch: batch[first] > 0.5),
            lambda _: np.flatnonzero(pq.read_table(table, columns=[first])[first].to_numpy() > 0.5),
        ),
    )
    some = jaxload.subset(jaxload.from_parquet(table), range(50_000))
    yield (
        "a loop over the rows of Parquet",
        (
            lambda _: list(some),
            lambda _: next(pq.ParquetFile(min(table.iterdir())).iter_batches(len(some))).to_pylist(),
        ),
    )

    def with_arrow(epoch):
        train(loop([column.to_numpy() for column in pq.read_table(table).columns], 4096, epoch))

    yield (
        "from_parquet, 10^6 rows of numbers, opened and read once",
        (once(jaxload.from_parquet, table, 4096), with_arrow),
    )

    def with_checksum(record):
        google_crc32c.value(record)
        return record

    tar, records = (sorted(folder.iterdir())[0] for folder in (data.tars(120_000), data.tfrecords(200_000)))
    for name, source, file, skip, check in (
        ("from_tar", jaxload.from_tar(tar)["bin"], tar, 512, bytes),
        ("from_tfrecord", jaxload.from_tfrecord(records, parse=False), records, 12, with_checksum),
    ):
        with open(file, "rb") as stream:
            memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        starts = np.arange(len(source)) * (len(memory) // len(source)) + skip
        slices = by_hand(
            (starts,),
            64,
            lambda batch, m=memory, check=check: [check(m[at : at + 3000]) for at in batch[0].tolist()],
            drain,
        )
        yield f"{name}, against slices of a map", (versus(source, 64, consume=drain)[0], slices)
