"""`transform`, `host_transform` and `batch_transform`."""

import gc
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Recorder, compilations, flat, lists, mesh, order, ragged

import jaxload


def test_an_examples_generator_can_go_to_another_process(key):
    def same(rng, _):
        return pickle.loads(pickle.dumps(rng)).random() == rng.random()

    assert flat(jaxload.epoch_iter(key, range(4), 2, epoch=0, host_transform=same)).all()


@pytest.mark.parametrize(("put", "offset"), [(np.asarray, 101), (jnp.asarray, 102), (jaxload.from_rows, 103)])
def test_nothing_compiles_after_the_first_epoch(key, put, offset):
    data, traces = put(np.ones((1003, 5), np.float32)), []

    def transform(key, x):
        traces.append(x.shape)
        return x + jax.random.normal(key) + offset  # a new program for each case

    counts = []
    for epoch in range(3):
        with compilations() as seen:
            list(jaxload.epoch_iter(key, data, 10, epoch=epoch, transform=transform))
        counts.append(len(seen))
    assert counts[0] > 0 and counts[1:] == [0, 0] and traces == [(5,)] * 3


def bits(key, _):
    return jax.random.key_data(key)


def test_each_example_has_its_own_randomness(key):
    def draws(batch_size, **options):
        epochs = [flat(jaxload.epoch_iter(key, range(64), batch_size, epoch=e, **options)) for e in range(3)]
        return np.concatenate(epochs).reshape(192, -1).tolist()

    on_device = draws(8, transform=bits)
    assert len({high for high, _ in on_device}) == len({low for _, low in on_device}) == 192
    assert draws(5, transform=bits, threads=0) == draws((2, 4), transform=bits) == on_device
    assert flat(jaxload.step_iter(key, range(64), 48, num_steps=4, transform=bits)).tolist() == on_device
    scan = jax.jit(lambda k: jaxload.scan_epoch(k, range(64), 8, lambda c, x: (c, x), 0, epoch=1, transform=bits)[1])
    assert scan(key).reshape(64, 2).tolist() == on_device[64:128]
    at = jax.jit(lambda s: jaxload.batch_at(key, jnp.arange(64), 48, step=s, shuffle="indexed", transform=bits))
    assert at(1).tolist() == on_device[48:96]

    def on_host(rng, _):
        return rng.integers(2**31)

    assert len({value for (value,) in draws(8, host_transform=on_host)}) == 192
    assert draws(8, host_transform=on_host) == draws(3, host_transform=on_host, threads=0)


def test_rbg_keys_give_examples_randomness_that_ignores_the_batch():
    key = jax.random.key(0, impl="rbg")
    one, other = (
        flat(jaxload.epoch_iter(key, range(8), size, epoch=0, transform=lambda k, _: jax.random.bits(k)))
        for size in (2, 8)
    )
    np.testing.assert_array_equal(one, other)


def test_without_a_key_transforms_get_none():
    seen = []

    def transform(randomness, x):
        seen.append(randomness)
        return x + 1

    (batch,) = jaxload.epoch_iter(None, range(2), 2, shuffle=False, transform=transform, host_transform=transform)
    assert batch.tolist() == [2, 3] and seen == [None] * 4  # with one call for the spec


def test_host_transform_fixes_ragged_rows_and_cannot_harm_the_data():
    rows = ragged([[1], [2, 3]])

    def total(_, example):
        example["x"][:] *= 2
        return {"sum": example["x"].sum() + example["y"], "name": "a"}

    (batch,) = jaxload.epoch_iter(None, {"x": rows, "y": jnp.arange(2)}, 2, shuffle=False, host_transform=total)
    assert lists(batch) == {"sum": [2, 11], "name": ["a", "a"]} and lists(rows) == [[1], [2, 3]]
    with pytest.raises(ValueError, match=r"row 1.*int64\[2\].*int64\[1\]"):
        list(jaxload.epoch_iter(None, rows, 2, shuffle=False, host_transform=lambda _, x: x))


def test_code_that_reuses_its_result():
    scratch = np.zeros(1)

    def fill(*arguments):
        scratch[:] = arguments[-1]
        return {"x": scratch}

    dataset = type("Dataset", (Recorder,), {"__getitem__": fill})(4)
    for data, transform in (jaxload.from_rows(dataset), None), (range(4), fill):
        (batch,) = jaxload.epoch_iter(None, data, 4, shuffle=False, host_transform=transform)
        assert batch["x"].ravel().tolist() == [0, 1, 2, 3]


def test_what_a_function_closes_over_goes_with_it(key):
    def run():
        large = jnp.ones(12_345)
        options = {"epoch": 0, "transform": lambda _, x: large[x]}
        jaxload.scan_epoch(key, np.arange(8), 4, lambda c, x: (c + x.sum() * large.sum(), None), 0.0, **options)
        list(jaxload.epoch_iter(key, range(8), 4, **options))

    for _ in range(4):
        run()
    gc.collect()
    assert not [array for array in jax.live_arrays() if array.shape == (12_345,)]


def test_a_transform_sees_what_it_closes_over_as_it_is_at_the_call(key):
    table = np.zeros(4, np.float32)

    def transform(_, x):
        return x * strength + jnp.asarray(table)[0]

    iterators = []
    for strength in 1, 2, 3:
        table[:] = 10 * strength
        iterators.append(jaxload.epoch_iter(key, jaxload.from_rows([1] * 5), 4, epoch=0, transform=transform))
    assert [set(flat(batches).tolist()) for batches in iterators] == [{11}, {22}, {33}]


def test_a_transform_compiles_only_when_its_program_changes(key):
    class Module:
        def augment(self, key, x):
            return jax.nn.relu(x + self.mean) * self.scale + 0 * jax.random.normal(key)

    module, counts, data = Module(), [], np.zeros((8, 3), np.float32)
    for value in 1.0, 2.0, 3.0:
        module.mean, module.scale = jax.device_put(np.full(3, value, np.float32)), np.float32([2, 2, value])
        with compilations() as seen:
            for transform in module.augment, lambda key, x: module.augment(key, x):
                batches = jaxload.epoch_iter(
                    key, data, 4, epoch=0, transform=transform, batch_transform=lambda k, x, _: -x
                )
                scanned = jaxload.scan_epoch(key, data, 4, keep, None, epoch=0, transform=transform)[1]
                assert (
                    lists(next(batches))[0]
                    == [-each for each in lists(scanned)[0][0]]
                    == [-2 * value] * 2 + [-(value**2)]
                )
        counts.append(len(seen))
    assert counts[0] > 0 and counts[1:] == [0, 0]


def keep(carry, item):
    return carry, item


def mixup(key, item, step):
    batch, mask = item
    other = jax.random.permutation(key, len(mask))
    return {"mixed": 100 * batch + batch[other], "mask": mask, "step": step, "bits": jax.random.bits(key)}


@pytest.mark.parametrize("axes", [None, "explicit", "auto", "mixed"])
def test_batch_transform_sees_the_global_item_and_the_step_of_the_run(key, axes):
    sharding = axes and jax.NamedSharding(mesh(axes), jax.P("d"))
    options = {"transform": lambda _, x: x + 1, "batch_transform": mixup, "last_batch": "pad"}
    expected = [lists_of(jaxload.epoch_iter(key, range(20), 8, epoch=epoch, **options)) for epoch in range(2)]
    assert [item["step"] for items in expected for item in items] == list(range(6))
    assert len({item["bits"] for items in expected for item in items}) == 6
    first = order(key, 20, 1)[:8] + 1
    assert [value // 100 for value in expected[1][0]["mixed"]] == first.tolist()
    assert sorted(value % 100 for value in expected[1][0]["mixed"]) == sorted(first)
    batches = jaxload.epoch_iter(key, range(20), 8, epoch=1, resume=4, sharding=sharding, **options)
    assert not axes or (batches.spec["mixed"].sharding, batches.spec["step"].sharding.spec) == (sharding, jax.P())
    assert lists_of(batches) == expected[1][1:]

    def scan(key, epoch):
        return jaxload.scan_epoch(key, np.arange(20), 8, keep, None, epoch=epoch, sharding=sharding, **options)[1]

    for ys in scan(key, 1), jax.jit(scan)(key, 1):
        assert [dict(zip(ys, values)) for values in zip(*lists(ys).values())] == expected[1]


def lists_of(batches):
    return jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), list(batches))


def test_batch_transform_in_steps_and_streams(key, tmp_path):
    options = {"batch_transform": lambda key, _, step: (step, jax.random.bits(key))}
    expected = lists_of(jaxload.step_iter(key, range(9), 4, num_steps=6, **options))
    at = jax.jit(lambda step: jaxload.batch_at(key, jnp.arange(9), 4, step=step, shuffle="indexed", **options))
    assert lists_of([at(5), jaxload.batch_at(key, range(9), 4, step=5, **options)]) == [expected[5]] * 2
    (tmp_path / "a.txt").write_text("a\n" * 9)
    for steps in None, 3:
        batches = jaxload.stream_iter(
            key, tmp_path, 4, epoch=1, num_steps=steps, host_transform=lambda *_: 0, **options
        )
        assert lists_of(batches) == expected[3:]


@pytest.mark.parametrize("name", ["transform", "batch_transform"])
def test_a_transform_without_a_return_is_refused(key, name):
    with pytest.raises(ValueError, match="returned None"):
        jaxload.epoch_iter(key, range(4), 2, epoch=0, **{name: lambda *_: None})


@pytest.mark.parametrize(
    ("name", "call"),
    [("transform", "key, example"), ("host_transform", "rng, example"), ("batch_transform", "key, item, step")],
)
def test_a_transform_of_the_example_alone_is_told_its_parameters(key, name, call):
    with pytest.raises(TypeError, match=call):
        jaxload.epoch_iter(key, range(4), 2, epoch=0, **{name: lambda example: example})
