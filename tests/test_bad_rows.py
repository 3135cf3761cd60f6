import errno
import io
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import flat, lists, mesh, ragged
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jaxload

KEY = jax.random.key(3)


def failing(bad, error=ValueError):
    def transform(rng, row):
        if row in bad:
            raise error(f"row {row} is bad")
        return {"x": row + 1, "noise": rng.random(2)}

    return transform


@given(st.sets(st.integers(0, 20)), st.sampled_from([1, 2]), st.sampled_from([0, None]), st.booleans())
def test_bad_rows_keep_their_places(bad, shards, prefetch, endless):
    bad = bad - {15}  # one of the first rows must show what a row looks like

    def run(bad, shard):
        options = {"host_transform": failing(bad), "max_bad_rows": 21, "shard": (shard, shards), "prefetch": prefetch}
        entry, more = (
            (jaxload.step_iter, {"num_steps": 9})
            if endless
            else (jaxload.epoch_iter, {"epoch": 0, "last_batch": "pad"})
        )
        batches = entry(KEY, range(21), 6, **options, **more)
        return flat(batches), batches

    for shard in range(shards):
        ((clean, real), unharmed), ((batch, mask), batches) = run(set(), shard), run(bad, shard)
        good = ~np.isin(clean["x"] - 1, list(bad))
        assert (mask == real & good).all() and (batches.cursor, len(batches)) == (unharmed.cursor, len(unharmed))
        assert (batch["x"] == clean["x"] * good).all() and (batch["noise"] == clean["noise"] * good[:, None]).all()
        assert [error.row for error in batches.errors] == list(dict.fromkeys((clean["x"][~good] - 1).tolist()))
        assert all(f"{error.origin} is bad" == str(error.cause) for error in batches.errors)


@pytest.mark.parametrize("workers", [0, 1])
def test_one_row_too_many_raises_in_its_turn(workers):
    options = {"shuffle": False, "host_transform": failing({0, 5, 13}), "workers": workers}
    batches = jaxload.epoch_iter(KEY, range(40), 4, epoch=0, max_bad_rows=2, **options)
    with pytest.raises(ValueError, match="(?s)row 13 is bad.*max_bad_rows=2"):
        list(batches)
    assert batches.stats.batches == 3 and [error.row for error in batches.errors] == [0, 5]


@pytest.mark.parametrize("error", [ConnectionError, TimeoutError, MemoryError, lambda text: OSError(errno.EIO, text)])
def test_a_fault_of_the_storage_always_raises(error):
    def wrapped(rng, row):
        try:
            return failing({5}, error)(rng, row)
        except OSError as cause:
            raise RuntimeError("row 5 is bad") from cause

    with pytest.raises((RuntimeError, MemoryError), match="row 5 is bad"):
        list(jaxload.epoch_iter(KEY, range(9), 4, epoch=0, max_bad_rows=9, host_transform=wrapped))


@pytest.mark.parametrize("sharded", [False, True])
def test_a_damaged_image_beside_other_leaves(tmp_path, sharded):
    (tmp_path / "a").mkdir()
    for index in range(4):
        Image.new("L", (8, 8), 200).save(tmp_path / f"a/{index}.png")
    (tmp_path / "a/0.png").write_bytes((tmp_path / "a/0.png").read_bytes()[:50])
    sharding = jax.NamedSharding(mesh("explicit"), jax.P("d")) if sharded else None
    others = jax.device_put(jnp.arange(1, 5), sharding), ragged([[1], [2], [3], [4]]), ragged(list("abcd"))
    own = jaxload.from_files(
        tmp_path, lambda path: np.asarray(Image.open(io.BytesIO(Path(path).read_bytes())).convert("L"))
    )
    for images in jaxload.from_images(tmp_path, (8, 8))["image"], own:
        batches = jaxload.epoch_iter(None, (images, others), 4, shuffle=False, max_bad_rows=1, sharding=sharding)
        (pixels, rest), mask = flat(batches)
        assert pixels.reshape(4, -1).max(axis=1).tolist() == [0, 200, 200, 200] and mask.tolist() == [
            False,
            *[True] * 3,
        ]
        assert lists(rest) == ([0, 2, 3, 4], [[], [2], [3], [4]], [None, "b", "c", "d"])
        assert batches.errors[0][:2] == (0, f"{tmp_path}/a/0.png")
    (tmp_path / "a/2.png").unlink()
    with pytest.raises(FileNotFoundError):
        list(jaxload.epoch_iter(None, own, 4, shuffle=False, max_bad_rows=9))


@pytest.mark.parametrize("workers", [0, 1])
def test_bad_lines_of_a_stream(tmp_path, workers):
    (tmp_path / "a.txt").write_bytes(b"x\n2\n\xff\n4\n5")
    options = {"host_transform": lambda _, line: int(line), "max_bad_rows": 2, "workers": workers}
    values, mask = flat(batches := jaxload.stream_iter(None, tmp_path, 2, shuffle=False, **options))
    assert values.tolist() == [0, 2, 0, 4, 5] and mask.tolist() == [False, True, False, True, True]
    assert [error.origin for error in batches.errors] == [f"{tmp_path}/a.txt, line {line}" for line in (1, 3)]
