"""The benchmarks' files, each written once."""

import io
import json
import tarfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from sklearn.datasets import load_sample_images

from bench.harness import prepared


def photos(width, height, n):
    """Parts of two real photos, mirrored to any size. Each file is a class, so that labels tell the rows apart."""

    def write(to):
        rng = np.random.default_rng(0)
        wide = [
            np.pad(photo, [(0, 3 * height), (0, 3 * width), (0, 0)], "reflect") for photo in load_sample_images().images
        ]
        for index in range(n):
            top, left = rng.integers(0, [height, width])
            (to / f"{index:04}").mkdir(exist_ok=True)
            pixels = wide[index % 2][top : top + height, left : left + width]
            Image.fromarray(pixels).save(to / f"{index:04}/a.jpg", quality=96 if width <= 500 else 90)

    return prepared(f"photos-{width}-{n}", write)


def tokens(n, length=1025):
    """`n` rows of uint16, whose first two values tell the rows apart."""

    def write(to):
        with open(to / "tokens.bin", "wb") as file:
            for start in range(0, n, 10**5):
                rows = np.random.default_rng(start).integers(0, 50_000, (min(10**5, n - start), length), np.uint16)
                rows[:, 0], rows[:, 1] = np.divmod(start + np.arange(len(rows)), 50_000)
                file.write(rows)

    return prepared(f"tokens-{n}", write) / "tokens.bin"


def columns(start, n):
    rng = np.random.default_rng(start)
    return {"id": np.arange(start, start + n), **{f"x{index}": rng.random(n, np.float32) for index in range(16)}}


def parquet(n):
    def write(to):
        for start in range(0, n, 10**6):
            pq.write_table(pa.table(columns(start, 10**6)), to / f"{start:09}.parquet", row_group_size=100_000)

    return prepared(f"parquet-{n}", write)


def csv(n):
    def write(to):
        for start in range(0, n, 10**5):
            frame = pd.DataFrame(columns(start, 10**5))
            frame.to_csv(to / "rows.csv", index=False, header=not start, mode="a" if start else "w")

    return prepared(f"csv-{n}", write) / "rows.csv"


def jsonl(n):
    def write(to):
        with open(to / "rows.jsonl", "w") as file:
            for index, values in enumerate(np.random.default_rng(0).integers(0, 50_000, (n, 31), np.int32)):
                print(json.dumps({"x": [index, *values.tolist()]}), file=file)

    return prepared(f"jsonl-{n}", write) / "rows.jsonl"


def samples(n, shards):
    """For each shard, its ids and their payloads of 3 kB."""
    for shard, ids in enumerate(np.split(np.arange(n), shards)):
        rng = np.random.default_rng(shard)
        yield shard, ((row, rng.bytes(3000)) for row in ids.tolist())


def tars(n, shards=8):
    def write(to):
        for shard, rows in samples(n, shards):
            with tarfile.open(to / f"{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
                for row, payload in rows:
                    for extension, data in ("bin", payload), ("cls", b"%d" % row):
                        (member := tarfile.TarInfo(f"{row:08}.{extension}")).size = len(data)
                        archive.addfile(member, io.BytesIO(data))

    return prepared(f"tar-{n}", write)


def tfrecords(n, shards=8):
    import tensorflow as tf

    def write(to):
        for shard, rows in samples(n, shards):
            with tf.io.TFRecordWriter(str(to / f"{shard}.tfrecord")) as writer:
                for row, payload in rows:
                    feature = {"image": {"bytes_list": {"value": [payload]}}, "label": {"int64_list": {"value": [row]}}}
                    writer.write(tf.train.Example(features={"feature": feature}).SerializeToString())

    return prepared(f"tfrecord-{n}", write)


def array_records(n, shards=8):
    from array_record.python.array_record_module import ArrayRecordWriter

    def write(to):
        for shard, rows in samples(n, shards):
            writer = ArrayRecordWriter(str(to / f"{shard}.array_record"), "group_size:1")
            for row, payload in rows:
                writer.write(row.to_bytes(4, "little") + payload)
            writer.close()

    return prepared(f"array_record-{n}", write)
