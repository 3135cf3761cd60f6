"""Step counts and cursors."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import Recorder, compilations, flat, order

import jaxload


def test_a_resumed_epoch_compiles_all_that_the_next_needs(key):
    data = np.ones((1003, 11), np.float32)
    list(jaxload.epoch_iter(key, data, 10, epoch=0, resume=3))
    with compilations() as seen:
        list(jaxload.epoch_iter(key, data, 10, epoch=1, resume=3))
    assert not seen


@pytest.mark.parametrize("prefetch", [0, None])
def test_resuming_twice_after_any_step(key, prefetch):
    def run(resume, steps):
        rows = []
        for epoch in range(3):
            batches = jaxload.epoch_iter(key, range(10), 4, epoch=epoch, resume=resume, prefetch=prefetch)
            while len(rows) < steps and (batch := next(batches, None)) is not None:
                rows.append(batch.tolist())
                cursor = json.loads(json.dumps(batches.cursor))
        return rows, cursor if rows else resume

    unbroken, _ = run(jaxload.Cursor(), 9)
    for stop in range(10):
        first, cursor = run(jaxload.Cursor(), stop)
        second, cursor = run(cursor, 2)
        assert first + second + run(cursor, 9)[0] == unbroken


def test_no_skipped_row_is_read():
    source = Recorder(10**6)
    with jaxload.epoch_iter(None, source, 4, shuffle=False, resume=100_000) as batches:
        assert batches.spec.shape == (4,) and next(batches)[0] == 400_000
    assert source.asked[0].tolist() == [0] and min(ids.min() for ids in source.asked[1:]) == 400_000


def test_a_cursor_under_another_batch_size(key):
    batches = jaxload.epoch_iter(key, range(22), 4, epoch=1, last_batch="drop")
    for _ in range(3):
        next(batches)
    np.testing.assert_array_equal(
        flat(jaxload.epoch_iter(key, range(22), 6, epoch=1, resume=batches.cursor)), order(key, 22, 1)[12:]
    )
    np.testing.assert_array_equal(
        flat(jaxload.epoch_iter(key, range(22), 5, epoch=1, resume=batches.cursor)), order(key, 22, 1)[12:]
    )
    list(batches)
    for epoch in 0, 1:
        again = jaxload.epoch_iter(key, range(22), 1, epoch=epoch, resume=batches.cursor)
        assert (list(again), again.cursor) == ([], batches.cursor)


def test_foreign_cursors_are_refused(key):
    arguments = {"key": key, "data": range(20), "batch_size": 4, "epoch": 0}
    batches = jaxload.epoch_iter(**arguments)
    next(batches)
    for change in {"key": jax.random.key(1)}, {"data": range(21)}, {"shuffle": "indexed"}, {"shuffle": False}:
        with pytest.raises(ValueError, match="another key, data length or order"):
            jaxload.epoch_iter(**{**arguments, **change}, resume=batches.cursor)
    with jax.threefry_partitionable(False), pytest.raises(ValueError, match="another key"):
        jaxload.epoch_iter(**arguments, resume=batches.cursor)


def test_a_cursor_survives_orbax(key, tmp_path):
    batches = jaxload.epoch_iter(key, range(20), 4, epoch=2)
    next(batches)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", {"cursor": batches.cursor})
        checkpointer.wait_until_finished()
        restored = [
            checkpointer.restore(tmp_path / "saved", like)["cursor"] for like in (None, {"cursor": jaxload.Cursor()})
        ]
    for cursor in *restored, jax.tree.map(jnp.asarray, batches.cursor), np.array(batches.cursor):
        np.testing.assert_array_equal(
            flat(jaxload.epoch_iter(key, range(20), 4, epoch=2, resume=cursor)), order(key, 20, 2)[4:]
        )


def test_a_trillion_rows_resumed_at_a_billion_steps(key):
    with jax.enable_x64():
        batches = jaxload.step_iter(key, range(10**12), 4096, resume=10**9)
        expected = next(jaxload.epoch_iter(key, range(10**12), 4096, epoch=4, resume=10**9))
    np.testing.assert_array_equal(next(batches), expected)
    assert batches.cursor[:2] == (4, 96 * 10**9 + 4096)
