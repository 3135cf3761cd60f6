"""The pure functions."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxload
from bench.harness import KEY, step
from bench.sweep.pairs import ones, through_buffer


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

    few = jax.device_put(ones(2000, 64))

    def add(total, batch):
        return total + step(batch), None

    scan = jax.jit(lambda x, table: jax.lax.scan(lambda total, rows: add(total, x[rows]), 0.0, table)[0])
    yield (
        "scan_epoch of 2,000 rows",
        (
            lambda e: ready(jaxload.scan_epoch(KEY, few, 50, add, 0.0, epoch=e)),
            lambda e: ready(scan(few, np.random.default_rng(e).permutation(2000).reshape(-1, 50))),
        ),
    )
    yield (
        "buffer_shuffle",
        (
            lambda e: list(jaxload.buffer_shuffle(KEY, range(100_000), 1000, epoch=e)),
            lambda _: list(through_buffer(range(100_000), 1000)),
        ),
    )
