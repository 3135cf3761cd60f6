import contextlib
import gc
import subprocess
import sys
import textwrap
import threading
import time

import jax
import numpy as np

import jaxload


def flat(batches):
    """Every batch, end to end, in NumPy."""
    return jax.tree.map(lambda *parts: np.concatenate([np.asarray(part) for part in parts]), *batches)


def lists(tree):
    return jax.tree.map(lambda leaf: [np.asarray(row).tolist() for row in np.asarray(leaf)], tree)


def order(key, n, epoch=0, shuffle=True):
    return flat(jaxload.epoch_iter(key, range(n), n, epoch=epoch, shuffle=shuffle))


def assert_serves(source, expected, batch_size=7, **options):
    """A shuffled epoch of `source` equals one of the arrays `expected`."""
    got, wanted = (
        flat(jaxload.epoch_iter(jax.random.key(3), data, batch_size, epoch=1, **options)) for data in (source, expected)
    )
    assert lists(got) == lists(wanted)
    assert jax.tree.map(lambda leaf: leaf.dtype, got) == jax.tree.map(lambda leaf: leaf.dtype, wanted)


def ragged(rows, dtype=None):
    return np.fromiter((np.asarray(row, dtype) if isinstance(row, list) else row for row in rows), object, len(rows))


def mesh(kind, shape=(4, 2), names=("d", "m")):
    types = {"explicit": ["Explicit"] * 2, "auto": ["Auto"] * 2, "mixed": ["Explicit", "Auto"]}[kind]
    devices = np.array(jax.devices("cpu")[: np.prod(shape)]).reshape(shape)
    return jax.sharding.Mesh(devices, names, tuple(getattr(jax.sharding.AxisType, t) for t in types[: len(shape)]))


class Recorder:
    """A user's source whose rows are their ids."""

    def __init__(self, n, before=lambda ids: None):
        self.n, self.before, self.asked = n, before, []

    def __len__(self):
        return self.n

    def __getitem__(self, ids):
        self.asked.append(ids.copy())
        self.before(ids)
        return ids


@contextlib.contextmanager
def compilations():
    next(jaxload.epoch_iter(jax.random.key(0), range(1999), 1, epoch=0))  # a process checks JAX's hash once
    seen, active = [], [True]
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: active and "backend_compile" in event and seen.append(event)
    )
    yield seen
    active.clear()


def threads_left():
    for attempt in range(200):
        if not (left := [thread for thread in threading.enumerate() if thread.name == "jaxload"]):
            break
        if not attempt:
            gc.collect()
        time.sleep(0.05)
    return left


def python(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
