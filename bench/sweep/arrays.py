"""Arrays of many shapes, and the iterators' options."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxload
from bench.harness import KEY, drain, loop, train
from bench.sweep.pairs import by_hand, ones, versus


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
    yield "transposed images", versus((ones(20_000, 3, 32, 32, dtype=np.uint8).transpose(0, 2, 3, 1),), 64)
    yield "int64 and float64", versus((ones(200_000, 32, dtype=float), ones(200_000, 8, dtype=int)), 256)
    texts = np.array([f"the words of row {row}" for row in range(200_000)], object)
    yield "strings", versus((texts,), 256, consume=drain)


def options():
    data = ones(100_001, 64), ones(100_001)
    yield "padding", (versus(data, 128, last_batch="pad")[0], by_hand(data, 128, lambda x: (x, np.ones(128, bool))))
    slices = lambda _: train((data[0][at : at + 128], data[1][at : at + 128]) for at in range(0, 100_001, 128))  # noqa: E731
    yield "no shuffle, against slices", (versus(data, 128, shuffle=False)[0], slices)
    yield "BlockShuffle", versus(data, 128, shuffle=jaxload.BlockShuffle(1000, 8))
    yield "LocalShuffle", versus(data, 128, shuffle=jaxload.LocalShuffle(4), last_batch="drop")
    yield "step_iter", (lambda _: train(jaxload.step_iter(KEY, data, 128, num_steps=782)), versus(data, 128)[1])
    yield '"indexed"', versus(data, 128, shuffle="indexed")
    yield "prefetch=2", versus(data, 128, prefetch=2)
    yield "a batch shape", (versus(data, (4, 32), last_batch="drop")[0], versus(data, 128)[1])
    tiny = (ones(100, 8),)
    yield (
        "step_iter over 100 rows",
        (
            lambda _: train(jaxload.step_iter(KEY, tiny, 25, num_steps=2000)),
            lambda _: train(batch for epoch in range(500) for batch in loop(tiny, 25, epoch)),
        ),
    )
    rng, weights = np.random.default_rng(0), np.arange(100_001) / np.arange(100_001).sum()
    drawn = lambda _: train((data[0][ids], data[1][ids]) for ids in rng.choice(100_001, (782, 128), p=weights))  # noqa: E731
    yield "Weighted", (versus(data, 128, shuffle=jaxload.Weighted(weights))[0], drawn)
    yield "a user's sampler", versus(data, 128, shuffle=lambda _, n: rng.permutation(n))

    def jitter(rng, example):
        return example[0] + np.float32(rng.random()), example[1]

    rows = ones(50_000, 64), ones(50_000)
    stack = lambda batch: tuple(map(np.stack, zip(*(jitter(rng, row) for row in zip(*batch)))))  # noqa: E731
    yield "host_transform", (versus(rows, 128, host_transform=jitter)[0], by_hand(rows, 128, stack))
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
