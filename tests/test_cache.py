import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Recorder, assert_serves, python, ragged

import jaxload


def every_kind(n):
    return {
        "dense": np.arange(n * 2, dtype=np.int32).reshape(n, 2),
        "half": np.arange(n).astype(jnp.bfloat16),
        "ragged": ragged([np.full((index % 3, index % 2 + 1), index, np.int16) for index in range(n)]),
        "other": (
            ragged([None if index % 5 == 0 else "é" * (index % 3) for index in range(n)]),
            ragged([bytes(index % 3) for index in range(n)]),
            ragged([{"words": ["a"] * (index % 2)} for index in range(n)]),
        ),
    }


def test_every_kind_of_leaf_in_plain_npy_files(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxload._read.cache._CHUNK_BYTES", 1000)
    assert_serves(jaxload.cache(every_kind(120), tmp_path / "cache"), every_kind(120))
    loaded = {path.name: np.load(path, allow_pickle=False) for path in (tmp_path / "cache").glob("*.npy")}
    np.testing.assert_array_equal(loaded["0.values.npy"], every_kind(120)["dense"], strict=True)
    assert len(jaxload.cache(np.zeros((0, 2)), tmp_path / "empty")) == 0


def test_a_cache_of_version_1_opens_unchanged(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "stored/cache-1", tmp_path / "cache")
    monkeypatch.setattr("jaxload._read.cache._publish", None)
    assert_serves(jaxload.cache(every_kind(6), tmp_path / "cache"), every_kind(6))


def test_a_fresh_cache_costs_a_few_rows(tmp_path):
    jaxload.cache(Recorder(5000), tmp_path)
    source = Recorder(5000)
    assert_serves(jaxload.cache(source, tmp_path), np.arange(5000), batch_size=1000)
    assert sum(map(len, source.asked)) == 16


@pytest.mark.parametrize("changed", [np.arange(101), np.arange(100) + 1, np.arange(100.0), {"x": np.arange(100)}])
def test_a_stale_cache_is_built_again(tmp_path, changed):
    old = jaxload.cache(np.arange(100), tmp_path / "cache")
    assert_serves(jaxload.cache(changed, tmp_path / "cache"), changed)
    with pytest.raises(OSError, match="has changed"):
        old[0]


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 140)])
def test_a_damaged_cache_is_built_again(tmp_path, damage):
    jaxload.cache(np.arange(100), tmp_path)
    damage(tmp_path / "0.values.npy")
    assert_serves(jaxload.cache(np.arange(100), tmp_path), np.arange(100))


def test_what_a_cache_refuses(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    for path in tmp_path, tmp_path / "thesis.tex":
        with pytest.raises(FileExistsError, match=r"thesis\.tex"):
            jaxload.cache(range(3), path)
    assert (tmp_path / "thesis.tex").read_text() == "mine"
    with pytest.raises(ValueError, match="other values each time"):
        jaxload.cache(jaxload.map_batches(range(9), lambda x: np.random.default_rng().random(len(x))), tmp_path / "a")
    with pytest.raises(TypeError, match="cannot be cached"):
        jaxload.cache(ragged(["a", 1]), tmp_path / "a")
    jaxload.cache(range(3), tmp_path / "a")
    (tmp_path / "a/jaxload-cache.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(ValueError, match="version 99"):
        jaxload.cache(range(3), tmp_path / "a")


BUILD = """
    import os, resource, signal, sys, time, jaxload
    path, fault = sys.argv[1:]
    if fault == "full":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
    def slow(ids):
        if len(ids) > 16 and 9000 in ids:
            print("built")
            os.kill(os.getpid(), signal.SIGKILL) if fault == "killed" else time.sleep(1)
        return ids
    print(jaxload.cache(jaxload.map_batches(range(10_000), slow), path)[:].sum())
"""


@pytest.mark.parametrize("fault", ["killed", "full"])
def test_the_run_after_a_failed_write_is_right(tmp_path, fault):
    failed = python(BUILD, tmp_path / "cache", fault)
    assert failed.returncode and not (tmp_path / "cache").exists()
    assert fault == "killed" or "cache was not written" in failed.stderr.replace(f"at {tmp_path}/cache ", "")
    assert_serves(jaxload.cache(range(10_000), tmp_path / "cache"), np.arange(10_000), batch_size=5000)
    assert sorted(os.listdir(tmp_path)) == [".cache.lock", "cache"]


def test_several_processes_build_one_cache_once(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: python(BUILD, tmp_path / "cache", "none"), range(3)))
    assert sorted(word for result in results for word in result.stdout.split()) == ["49995000"] * 3 + ["built"]


def test_leaves_whose_type_shows_in_few_rows(tmp_path):
    def columns(ids):
        blobs = ragged([b"x" if row == 1500 else None for row in ids])
        return (
            blobs,
            [[0.5] * (row == 1) for row in ids.tolist()],
            np.array(["long" if row == 2 else "a" for row in ids]),
        )

    blobs, floats, names = jaxload.cache(jaxload.map_batches(range(2000), columns), tmp_path)[[1, 2, 1500]]
    assert (blobs.tolist(), floats[0].tolist(), names.tolist()) == ([None, None, b"x"], [0.5], ["a", "long", "a"])
