"""Inputs that nothing was tuned to, each beside the simplest good alternative. The worst come first."""

import functools
import os

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa

import jaxload
from bench.harness import KEY, drain, figure, loop, prepared, step, timed, train


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def versus(data, size, ours=None, consume=train, **options):
    source = data if ours is None else ours
    return (
        lambda epoch: consume(jaxload.epoch_iter(KEY, source, size, epoch=epoch, **options)),
        lambda epoch: consume(loop(data, size, epoch)),
    )


def by_hand(data, size, then, consume=train):
    return lambda epoch: consume(map(then, loop(data, size, epoch)))


class Wrapper:
    def __init__(self, array):
        self.array = array

    def __len__(self):
        return len(self.array)

    def __getitem__(self, rows):
        return self.array[rows]


def shapes():
    for size, n in (1, 5000), (16, 50_000), (4096, 400_000), (65_536, 1_000_000):
        yield f"batch {size:,}", versus((ones(n, 16), ones(n)), size)
    yield "rows of 4 bytes", versus((ones(300_000),), 256)
    yield "rows of 20 kB", versus((ones(20_000, 5000),), 32)
    yield "rows of 10 MB", versus((ones(48, 2_500_000),), 4)
    yield "20 leaves", versus(tuple(ones(40_000, 4) for _ in range(20)), 128)
    yield "20 leaves of different shapes", versus(tuple(ones(40_000, width + 1) for width in range(20)), 128)
    yield "200 leaves", versus(tuple(ones(10_000) for _ in range(200)), 128)
    yield "epochs of 100 rows", versus((ones(100, 8), ones(100)), 32)
    yield "epochs of 2,000 rows", versus((ones(2000, 64), ones(2000)), 64)
    yield "epochs of 10,000 rows", versus((ones(10_000, 64), ones(10_000)), 64)
    yield "2 × 10^7 rows", versus((ones(20_000_000, 2),), 1024)
    yield "strided rows", versus((ones(100_000, 128)[:, ::2],), 128)
    yield "Fortran order", versus((np.asfortranarray(ones(100_000, 64)),), 128)
    yield "int64 and float64", versus((ones(200_000, 32, dtype=float), ones(200_000, 8, dtype=int)), 256)
    yield (
        "strings",
        versus((np.array([f"the words of row {row}" for row in range(200_000)], object),), 256, consume=drain),
    )


def options():
    data = ones(100_001, 64), ones(100_001)
    yield "padding", (versus(data, 128, last_batch="pad")[0], by_hand(data, 128, lambda x: (x, np.ones(128, bool))))
    slices = lambda _: train((data[0][at : at + 128], data[1][at : at + 128]) for at in range(0, 100_001, 128))  # noqa: E731
    yield "no shuffle, against slices", (versus(data, 128, shuffle=False)[0], slices)
    yield "BlockShuffle", versus(data, 128, shuffle=jaxload.BlockShuffle(1000, 8))
    yield "LocalShuffle", versus(data, 128, shuffle=jaxload.LocalShuffle(4), last_batch="drop")
    yield "step_iter", (lambda _: train(jaxload.step_iter(KEY, data, 128, num_steps=782)), versus(data, 128)[1])
    tiny = (ones(100, 8),)
    yield (
        "step_iter over 100 rows",
        (
            lambda _: train(jaxload.step_iter(KEY, tiny, 25, num_steps=2000)),
            lambda _: train(batch for epoch in range(500) for batch in loop(tiny, 25, epoch)),
        ),
    )
    rng = np.random.default_rng(0)

    def jitter(rng, example):
        return example[0] + np.float32(rng.random()), example[1]

    few = ones(10_000, 64), ones(10_000)
    stack = lambda batch: tuple(map(np.stack, zip(*(jitter(rng, row) for row in zip(*batch)))))  # noqa: E731
    yield "host_transform", (versus(few, 128, host_transform=jitter)[0], by_hand(few, 128, stack))
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "d"), jax.P("d"))
    for name, block in ("small", (ones(65_536, 16),)), ("large", (ones(4096, 40_000),)):
        put = functools.partial(jax.device_put, device=sharding)
        yield (
            f"8 devices, {name} rows",
            (versus(block, 128, consume=drain, sharding=sharding)[0], by_hand(block, 128, put, drain)),
        )
    spread, take = (
        jax.device_put(ones(16_384, 64), sharding.update(spec=jax.P())),
        jax.jit(jnp.take, static_argnums=2, out_shardings=sharding),
    )
    yield (
        "8 devices, resident data",
        (
            versus(spread, 128, consume=drain, sharding=sharding)[0],
            by_hand((np.arange(16_384),), 128, lambda rows: take(spread, rows[0], 0), drain),
        ),
    )


def sources():
    x = ones(100_000, 64)
    yield "a user's source", versus((x,), 128, (Wrapper(x),))
    yield "map_batches", (versus(jaxload.map_batches(x, np.sqrt), 128)[0], by_hand((x,), 128, lambda b: np.sqrt(b[0])))
    yield "split_rows", versus((x[:80_000],), 128, (jaxload.split_rows(KEY, x, [0.8, 0.2])[0],))
    yield "concat of 10", versus((x,), 128, (jaxload.concat(np.split(x, 10)),))
    rows = [(row, 1) for row in x[:20_000]]
    collate = lambda ids: tuple(map(np.array, zip(*(rows[i] for i in ids[0].tolist()))))  # noqa: E731
    yield "from_rows", (versus(jaxload.from_rows(rows), 128)[0], by_hand((np.arange(20_000),), 128, collate))
    table = pa.table({"a": x[:, 0], "b": x[:, 1]})
    yield "from_arrow", versus((x[:, 0].copy(), x[:, 1].copy()), 128, jaxload.from_arrow(table))

    def write(to):
        np.save(to / "x.npy", ones(100_000, 256))
        for index in range(200):
            np.save(to / f"part{index}.npy", x[:500])
        with h5py.File(to / "x.h5", "w") as file:
            file["x"] = x[:20_000]

    folder = prepared("sweep", write)
    yield "from_npy", versus((np.load(folder / "x.npy", mmap_mode="r"),), 128, (jaxload.from_npy(folder / "x.npy"),))
    parts = [np.load(path, mmap_mode="r").view(np.ndarray) for path in folder.glob("part*")]
    pick = lambda ids: np.array([parts[i // 500][i % 500] for i in ids[0].tolist()])  # noqa: E731
    yield (
        "from_npy, 200 parts",
        (versus(jaxload.from_npy(folder / "part*"), 128)[0], by_hand((np.arange(100_000),), 128, pick)),
    )
    stored = h5py.File(folder / "x.h5")["x"]
    yield "h5py", (versus(stored, 128)[0], by_hand((np.arange(20_000),), 128, lambda ids: stored[np.sort(ids[0])]))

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
    lengths = np.random.default_rng(0).integers(1, 129, 30_000)
    texts = np.fromiter((np.ones(length, np.int32) for length in lengths), object)

    def pad(batch):
        padded = np.zeros((len(batch[0]), 128), np.int32)
        for out, text in zip(padded, batch[0]):
            out[: len(text)] = text
        return padded

    yield "Buckets", (versus(texts, 64, shuffle=jaxload.Buckets(lengths, [32, 64, 128]))[0], by_hand((texts,), 64, pad))


def functions():
    x, rows = ones(100_000, 64), np.random.default_rng(0).integers(0, 100_000, 128)
    resident, ready = jnp.asarray(x), jax.block_until_ready

    def plain_order(epoch, n=100_000):
        return jax.random.permutation(jax.random.fold_in(KEY, epoch), n)

    yield (
        "permutation of 100",
        (lambda e: ready(jaxload.permutation(KEY, 100, epoch=e)), lambda e: ready(plain_order(e, 100))),
    )
    yield (
        "shuffle, NumPy",
        (lambda e: jaxload.shuffle(KEY, x, epoch=e), lambda e: np.random.default_rng(e).permutation(x)),
    )
    yield (
        "shuffle, jax.Array",
        (lambda e: ready(jaxload.shuffle(KEY, resident, epoch=e)), lambda e: ready(resident[plain_order(e)])),
    )
    yield (
        "epoch_indices",
        (
            lambda e: ready(jaxload.epoch_indices(KEY, 100_000, 100, epoch=e)),
            lambda e: ready(plain_order(e).reshape(-1, 100)),
        ),
    )
    yield "gather, NumPy", (lambda _: ready(jaxload.gather(x, rows)), lambda _: ready(jax.device_put(x[rows])))
    yield "gather, jax.Array", (lambda _: ready(jaxload.gather(resident, rows)), lambda _: ready(resident[rows]))

    def drawn(x, number):
        return x[jax.random.randint(jax.random.fold_in(KEY, number), (128,), 0, len(x))]

    def at(x, number):
        return jaxload.batch_at(KEY, x, 128, step=number, shuffle="indexed")

    yield (
        "batch_at, against draws with replacement",
        (lambda e: ready(at(resident, e)), lambda e: ready(drawn(resident, e))),
    )
    scans = [jax.jit(lambda x, fn=fn: jax.lax.map(lambda s: step(fn(x, s)), jnp.arange(1000))) for fn in (at, drawn)]
    yield "batch_at in a scan, against the same", tuple(lambda _, scan=scan: ready(scan(resident)) for scan in scans)


def run(only=""):
    results = []
    for cases in shapes, options, sources, functions:
        for name, (ours, other) in cases():
            if only in name or only == cases.__name__:
                results.append((name, *timed({"ours": ours, "other": other}, seconds=0.6).values()))
    for name, ours, other in sorted(results, key=lambda result: result[2] / result[1]):
        yield {
            "case": name,
            "jaxload, ms": figure(ours * 1e3),
            "by hand, ms": figure(other * 1e3),
            "×": f"{other / ours:.2f}",
        }
