"""Eight devices, compiled loops and transforms."""

import jax
import jax.numpy as jnp
import numpy as np
from cyreal.loader import DataLoader
from cyreal.sources import ArraySource
from cyreal.transforms import BatchTransform

import jaxload
from bench.harness import KEY, drain, figure, loop, timed, train


def row(name, times, batches):
    ours = times.pop("jaxload")
    for other, seconds in times.items():
        each = [figure(value / batches * 1e6) for value in (ours, seconds)]
        yield {"workload": name, "jaxload": each[0], "against": other, "theirs": each[1], "×": f"{seconds / ours:.1f}"}


def rows(n, *shape):
    return np.random.default_rng(0).random((n, *shape), np.float32), np.arange(n, dtype=np.int32)


def sharded(name, data, size, consume):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "d"), jax.P("d"))
    runs = {
        "jaxload": lambda epoch: consume(jaxload.epoch_iter(KEY, data, size, epoch=epoch, sharding=sharding)),
        "NumPy gather and device_put": lambda e: consume(jax.device_put(x, sharding) for x in loop(data, size, e)),
    }
    return row(name, timed(runs), len(data[0]) / size)


def scans(name, data, size):
    data, n = jax.device_put(data), len(data[0])
    table = jnp.arange(n)[jaxload.permutation(KEY, n)].reshape(-1, size)

    def f(total, batch, mask=None):
        return total + batch[0].sum() + batch[1].sum(), None

    @jax.jit
    def by_hand(data, table):
        return jax.lax.scan(lambda total, rows: f(total, [leaf[rows] for leaf in data]), 0.0, table)[0]

    loader = DataLoader([ArraySource({0: data[0], 1: data[1]}, ordering="shuffle"), BatchTransform(batch_size=size)])
    state, with_cyreal = loader.init_state(KEY), jax.jit(lambda state: loader.scan_epoch(state, 0.0, f)[:2])
    runs = {
        "jaxload": lambda epoch: jaxload.scan_epoch(KEY, data, size, f, 0.0, epoch=epoch)[0].block_until_ready(),
        "scan by hand, plus jaxload.permutation": lambda e: jax.block_until_ready(
            (jaxload.permutation(KEY, n, epoch=e), by_hand(data, table))
        ),
        "cyreal": lambda _: jax.block_until_ready(with_cyreal(state)),
    }
    return row(name, timed(runs), n / size)


def transforms(name, data, size):
    def augment(key, example):
        x, y = example
        return jnp.where(jax.random.bernoulli(key), x[::-1], x) * 2, y

    @jax.jit
    def by_hand(key, step, batch):
        return jax.vmap(augment)(jax.random.split(jax.random.fold_in(key, step), len(batch[0])), batch)

    runs = {
        "jaxload": lambda epoch: train(jaxload.epoch_iter(KEY, data, size, epoch=epoch, transform=augment)),
        "jit and vmap by hand, after jaxload": lambda e: train(
            by_hand(KEY, *item) for item in enumerate(jaxload.epoch_iter(KEY, data, size, epoch=e))
        ),
        "jit and vmap by hand, after the loop": lambda e: train(
            by_hand(KEY, *x) for x in enumerate(loop(data, size, e))
        ),
    }
    return row(name, timed(runs), len(data[0]) / size)


def run():
    narrow, wide = rows(128_000, 32), rows(51_200, 784)
    for name, data, size in ("128,000 × 32, batch 256", narrow, 256), ("51,200 × 784, batch 128", wide, 128):
        yield from sharded(f"8 devices, no step: {name}", data, size, drain)
        yield from sharded(f"8 devices, with a step: {name}", data, size, lambda batches: train(batches, local_step))
        yield from scans(f"scan_epoch: {name}", data, size)
        yield from transforms(f"transform: {name}", data, size)


@jax.jit
def local_step(batch):
    """No sum across devices: eight of them on fewer cores would spend the time waiting for each other."""
    return batch[0][:, 0] + batch[1]
