"""Cursors that users stored with a release, and the batches that must follow them in every later one."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import ragged

import jaxload

KEY = jax.random.key(7)
LENGTHS = np.arange(50) % 7 + 1
DOCUMENTS = ragged([[index] * length for index, length in enumerate(LENGTHS)], np.int32)
STORED = Path(__file__).parent / "stored/cursors-1.json"


def epoch(data=range(50), **options):
    return lambda resume, _: jaxload.epoch_iter(KEY, data, 4, epoch=1, resume=resume, **options)


def stream(resume, folder):
    for part in range(5):
        (folder / f"{part}.txt").write_bytes(b"".join(b"%d\n" % (10 * part + row) for row in range(10)))
    return jaxload.stream_iter(KEY, folder, 4, epoch=1, buffer_size=6, resume=resume)


def mixed(resume, _):
    data = jaxload.mix([range(5), range(10, 30), range(40, 47)], {0: [1, 2, 3], 6: [0.5, 0.1, 0.2]})
    return jaxload.step_iter(KEY, data, 4, resume=resume)


RUNS = {
    "default": epoch(),
    "indexed": epoch(shuffle="indexed"),
    "stored": epoch(shuffle=False),
    "local": epoch(shuffle=jaxload.LocalShuffle(2)),
    "block": epoch(shuffle=jaxload.BlockShuffle(7, 2)),
    "weighted": epoch(shuffle=jaxload.Weighted(LENGTHS)),
    "sampler": epoch(shuffle=jax.random.permutation),
    "buckets": epoch(DOCUMENTS, shuffle=jaxload.Buckets(LENGTHS, [3, 7])),
    "packed": epoch(jaxload.pack(DOCUMENTS, 9)),
    "transform": epoch(transform=lambda key, _: jax.random.key_data(key)),
    "host_transform": epoch(host_transform=lambda rng, _: rng.bit_generator.random_raw() >> 40),
    "stream": stream,
    "mix": mixed,
}


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_cursor_leads_to_the_same_batch(tmp_path, name, x64):
    cursor, expected = json.loads(STORED.read_text())[name]
    with jax.enable_x64(x64):
        assert jax.tree.map(lambda leaf: leaf.tolist(), next(RUNS[name](cursor, tmp_path))) == expected
