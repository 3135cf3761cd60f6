"""The formats that data sets are published in, with a warm page cache and no step."""

import grain
import numpy as np
import pandas as pd
import tensorflow as tf
import webdataset

import jaxload
from bench import data
from bench.harness import KEY, contest, fresh_index, loop, ours


def tar(n=120_000, size=256):
    folder = data.tars(n)
    shards = sorted(map(str, folder.iterdir()))

    def usual(workers):
        samples = webdataset.WebDataset(shards, shardshuffle=8).shuffle(1000).to_tuple("bin", "cls").batched(size)
        options = {"multiprocessing_context": "fork", "persistent_workers": True} if workers else {}
        loader = webdataset.WebLoader(samples, batch_size=None, num_workers=workers, **options)
        return lambda _: ({"cls": batch[1]} for batch in loader)

    loaders = {
        "jaxload": ours(lambda: jaxload.from_tar(folder, index=fresh_index()), size),
        "webdataset, usual: no workers": usual(0),
        "webdataset, best: 2 workers": usual(2),
    }
    return contest("Tar shards, samples of 3 kB", n, loaders, lambda batch: list(map(int, batch["cls"])))


def tfrecord(n=200_000, size=256):
    folder = data.tfrecords(n)
    shards = sorted(map(str, folder.iterdir()))
    features = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}

    def parse(records):
        return tf.io.parse_example(records, features)

    def best(parallel):
        records = tf.data.TFRecordDataset(shards, buffer_size=2**20, num_parallel_reads=parallel).shuffle(10_000)
        return lambda _: records.batch(size).map(parse, parallel).prefetch(2).as_numpy_iterator()

    usual = tf.data.TFRecordDataset(shards, num_parallel_reads=tf.data.AUTOTUNE).shuffle(10_000)
    usual = usual.map(lambda record: tf.io.parse_single_example(record, features), tf.data.AUTOTUNE)
    loaders = {
        "jaxload": ours(lambda: jaxload.from_tfrecord(folder, index=fresh_index()), size),
        "tf.data, usual: parsed by record": lambda _: usual.batch(size).prefetch(2).as_numpy_iterator(),
        "tf.data, best: parsed by batch|1": best(None),
        "tf.data, best: parsed by batch|auto": best(tf.data.AUTOTUNE),
    }
    return contest("TFRecord, parsed, 3 kB", n, loaders, lambda batch: batch["label"])


def array_record(n=120_000, size=256):
    folder = data.array_records(n)
    shards = sorted(map(str, folder.iterdir()))

    def with_grain(options, batched=False):
        source = grain.sources.ArrayRecordDataSource(shards)

        def epoch(number):
            if batched:
                batches = (
                    grain.MapDataset.range(n)
                    .shuffle(number)
                    .batch(size)
                    .map(lambda ids: source.__getitems__(ids.tolist()))
                )
            else:
                batches = grain.MapDataset.source(source).shuffle(number).batch(size, batch_fn=list)
            return batches.to_iter_dataset(options)

        return epoch

    loaders = {
        "jaxload": ours(lambda: jaxload.from_array_record(folder, index=fresh_index()), size),
        "Grain, usual": with_grain(None),
        **{
            f"Grain, best: tuned threads or batched reads|{threads, batched}": with_grain(
                grain.ReadOptions(threads, 2 * threads), batched
            )
            for threads in (0, 2)
            for batched in (False, True)
        },
    }
    return contest("ArrayRecord, 3 kB", n, loaders, lambda batch: [int.from_bytes(x[:4], "little") for x in batch])


def csv(n=500_000, size=1024):
    path = data.csv(n)

    def with_pandas(**options):
        def epoch(number):
            frame = pd.read_csv(path, **options)
            columns = [frame[name].to_numpy() for name in frame]
            return (dict(zip(frame.columns, batch)) for batch in loop(columns, size, number))

        return epoch

    def once(epoch):
        return jaxload.epoch_iter(KEY, jaxload.from_csv(path, index=fresh_index()), size, epoch=epoch)

    loaders = {
        "jaxload": once,
        "pandas and a NumPy loop, usual": with_pandas(),
        "pandas and a NumPy loop, pyarrow's engine": with_pandas(engine="pyarrow"),
    }
    return contest("CSV of 17 columns, opened and read once", n, loaders, lambda batch: np.asarray(batch["id"]))


PARTS = tar, tfrecord, array_record, csv
