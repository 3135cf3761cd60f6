import collections
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Recorder, assert_serves, lists, order, ragged

import jaxload


def test_views_compose():
    data = jaxload.concat([{"x": range(5)}, {"x": Recorder(0)}, {"x": jnp.arange(5, 9)}, {"x": Recorder(3)}])
    doubled = jaxload.map_batches(jaxload.subset(data, [11, 0, 0, 4, 5, 8]), lambda batch: batch["x"] * 2)
    assert_serves(jaxload.windows(doubled, 2, stride=2), np.array([[4, 0], [0, 8], [10, 16]]), batch_size=1)
    assert_serves(jaxload.windows(data, 4), {"x": np.array([[0, 1, 2, 3], [4, 5, 6, 7], [8, 0, 1, 2]])})


def test_indexing():
    view = jaxload.subset(np.arange(10), slice(None, None, -2))
    assert (view[-1], view[1:3].tolist(), view[[[0], [4]]].tolist(), list(view)) == (
        1,
        [7, 5],
        [[9], [1]],
        [9, 7, 5, 3, 1],
    )
    assert jaxload.subset(range(10**12), range(5, 10**12, 2))[10**11] == 2 * 10**11 + 5


def test_map_batches_gets_one_batch_and_may_return_lists():
    sizes = []

    def repeat(ids):
        sizes.append(len(ids))
        return {"tokens": [[7] * index for index in ids], "name": [str(index) for index in ids]}

    expected = {"tokens": ragged([[7] * index for index in range(6)], int), "name": ragged(list("012345"))}
    assert_serves(jaxload.map_batches(range(6), repeat), expected, batch_size=2)
    assert sizes == [1, 1, 2, 2, 2]  # row 0 holds an empty list, so row 1 fixes the dtype


def test_bad_views():
    with pytest.raises(IndexError, match="found 5"):
        jaxload.subset(range(5), [5])
    with pytest.raises(TypeError, match="flatnonzero"):
        jaxload.subset(range(2), [True, False])
    with pytest.raises(ValueError, match="no window of 6"):
        jaxload.windows(range(5), 6)
    with pytest.raises(ValueError, match="part 0.*part 1"):
        jaxload.concat([{"a": range(2)}, {"b": range(2)}])
    with pytest.raises(ValueError, match="part 0.*part 1"):
        jaxload.concat([range(2), jaxload.from_rows([0.5])])[:]
    with pytest.raises(ValueError, match="asked for 3 rows"):
        jaxload.map_batches(range(3), lambda x: x[x > 0])[:]


def test_split_rows(key):
    parts = [part[:].tolist() for part in jaxload.split_rows(key, range(101), [0.7, 0.2, 0.1])]
    assert list(map(len, parts)) == [71, 20, 10] and sorted(parts[0] + parts[1] + parts[2]) == list(range(101))
    assert parts[2] == [2, 18, 24, 31, 38, 47, 58, 77, 87, 95]
    assert jaxload.split_rows(jax.random.key(8), range(101), [0.7, 0.2, 0.1])[2][:].tolist() != parts[2]
    assert [part[:].tolist() for part in jaxload.split_rows(None, range(4), [0.75, 0.25])] == [[0, 1, 2], [3]]
    assert len(set(jaxload.split_rows(key, range(10**12), [0.5, 0.5])[1][:1000].tolist())) == 1000
    for fractions, message in ([0.5, 0.4], "add up"), ([0.999, 0.001], "no row"):
        with pytest.raises(ValueError, match=message):
            jaxload.split_rows(key, range(10), fractions)


def test_from_rows():
    rows = [{"x": np.full(2, index), "tokens": [index] * index, "y": index, "name": str(index)} for index in range(4)]
    expected = {name: ragged([row[name] for row in rows], int) for name in ("x", "tokens", "name")}
    assert_serves(jaxload.from_rows(rows, ragged=True), {**expected, "y": np.arange(4)}, batch_size=1)
    source = jaxload.from_rows(rows[1:])
    source[0]
    with pytest.raises(ValueError, match=r"row 1, the row\['tokens'\] is int64\[2\].*ragged=True"):
        source[1]


@pytest.mark.parametrize("rows", [[{"a": 1}, {"b": 1}], [1, None], [1, "x"], [5, 2**63 + 1], [(1, 2), (1, 2, 3)]])
def test_rows_that_differ(rows):
    with pytest.raises(ValueError, match="row 1"):
        jaxload.from_rows(rows)[:]


def test_a_pytorch_dataset():
    torch = pytest.importorskip("torch")
    dataset = torch.utils.data.TensorDataset(torch.arange(20.0).reshape(10, 2), torch.arange(10))
    assert_serves(jaxload.from_rows(dataset), (np.arange(20.0).reshape(10, 2), np.arange(10)))
    assert lists(jaxload.from_rows(torch.utils.data.Subset(dataset, [3]))[:]) == ([[6, 7]], [3])
    assert_serves(dataset.tensors, (np.arange(20.0).reshape(10, 2), np.arange(10)))
    with pytest.raises(ValueError, match=r"row 1, the row is float32\[3\]"):
        jaxload.from_rows([torch.zeros(2), torch.zeros(3)])[:]


@pytest.mark.parametrize("kind", [list, collections.UserList])  # read at once, and row by row
def test_pytorch_tensors_are_held_to_the_first_row(kind):
    torch = pytest.importorskip("torch")
    rows = [(torch.arange(6.0).reshape(3, 2).T + i, torch.tensor(2**40 + i), torch.tensor(i / 2)) for i in range(4)]
    x, y, z = jaxload.from_rows(kind(rows))[[3, 1]]
    assert (x.dtype, y.dtype, z.dtype) == (np.float32, np.int64, np.float32)
    assert lists((x, y, z)) == ([rows[3][0].tolist(), rows[1][0].tolist()], [2**40 + 3, 2**40 + 1], [1.5, 0.5])
    for wrong in torch.tensor(0.5), torch.tensor([1]), torch.tensor(True):
        for ids in [1], [0, 1]:
            with pytest.raises(ValueError, match="At row 1"):
                jaxload.from_rows(kind([torch.tensor(1), wrong]))[ids]


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("wrap", [lambda x: x, jaxload.from_rows, lambda x: jaxload.from_rows(list(x))])
def test_pytorch_tensors_with_gradients_and_short_floats(tmp_path, name, wrap):
    torch = pytest.importorskip("torch")
    tensor = torch.arange(12.0, requires_grad=True).reshape(2, 6).T.to(getattr(torch, name))
    wanted = np.arange(12).reshape(2, 6).T.astype(getattr(jnp, name))
    assert_serves(wrap(tensor), wanted)
    assert set(order(jax.random.key(0), 6, shuffle=jaxload.Weighted(tensor[:, 0])).tolist()) <= {1, 2, 3, 4, 5}
    assert_serves(jaxload.cache(wrap(tensor), tmp_path), wanted)


def test_a_grain_dataset_needs_no_from_rows():
    rows = np.arange(12).reshape(6, 2)
    assert_serves(pytest.importorskip("grain").MapDataset.source(rows).map(np.flip), rows[:, ::-1])


def test_a_grain_source():
    grain = pytest.importorskip("grain")
    assert_serves(jaxload.from_rows(grain.sources.RangeDataSource(0, 20, 2)), np.arange(0, 20, 2))
    assert_serves(jaxload.from_rows(grain.MapDataset.range(9).map(lambda x: {"x": x})), {"x": np.arange(9)})


def test_rows_with_none_among_text_and_integers_among_floats():
    rows = [{"text": text, "y": y} for text, y in [(None, 0.5), (None, 2), ("a", 1), ("b", 3)]]
    batches = list(jaxload.epoch_iter(None, jaxload.from_rows(rows), 2, shuffle=False))
    assert [batch["text"].tolist() for batch in batches] == [[None, None], ["a", "b"]]
    assert [batch["y"].dtype for batch in batches] == [np.float32] * 2


def test_windows_of_strings():
    assert jaxload.windows(np.array(list("abcd"), "T"), 2)[1].tolist() == ["c", "d"]


def test_a_dataset_can_grow_in_a_loop(tmp_path):
    data = np.arange(1)
    for value in range(1, 300):
        data = jaxload.concat([data, np.array([value])])
    assert sorted(np.concatenate(list(jaxload.epoch_iter(jax.random.key(0), data, 100, epoch=0)))) == list(range(300))
    assert jaxload.cache(data, tmp_path / "cache")[:].tolist() == list(range(300))


def test_objects_that_answer_to_any_name_can_be_mapped():
    class Row(collections.UserDict):
        __getattr__ = collections.UserDict.get

    rows = jaxload.map_rows(ragged([Row(x=value) for value in range(4)]), lambda row: row.x)
    assert next(jaxload.epoch_iter(None, rows, 4, shuffle=False)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("threads", [0, 4])
def test_the_first_rows_of_slow_sets_are_read_together_if_threads_are_allowed(key, threads):
    callers = {}

    def slow(number):
        def note(batch):
            if number not in callers:
                callers[number] = threading.get_ident()
                time.sleep(0.02)
            return batch

        return note

    mixed = jaxload.mix([jaxload.map_batches(range(5), slow(number)) for number in range(12)], [1] * 12)
    next(jaxload.step_iter(key, mixed, 1, threads=threads))
    assert len(callers) == 12 and (len(set(callers.values())) > 1) == (threads > 0)


def test_a_loop_over_a_source_gives_its_rows_from_few_reads():
    ids = Recorder(5000)
    source = jaxload.map_batches(ids, lambda x: {"x": np.stack([x, -x], 1), "some": [np.ones(i % 3) for i in x]})
    rows = list(source)
    assert len(rows) == 5000 and len(ids.asked) < 20 and max(map(len, ids.asked)) == 1024
    assert repr(rows[::499]) == repr([source[row] for row in range(0, 5000, 499)])
    assert list(jaxload.subset(source, range(0))) == []


def test_a_loop_over_a_source_ends_at_a_bad_row_with_its_error():
    seen = []
    with pytest.raises(IndexError, match="row 20"):
        seen.extend(jaxload.map_rows(range(30), list(range(20)).__getitem__))
    assert seen == list(range(20))


def test_a_loop_over_large_rows_holds_few():
    ids = Recorder(20)
    assert sum(1 for _ in jaxload.map_rows(ids, lambda _: np.zeros(2**21, np.uint8))) == 20
    assert max(map(len, ids.asked)) == 2


def test_overlapping_windows_compute_a_row_once_and_share_nothing():
    calls = []
    rows = jaxload.map_rows(range(10), lambda row: calls.append(row) or (np.full(row + 1, row), row), ragged=True)
    arrays, numbers = jaxload.windows(rows, 3, 1)[:]
    assert calls == [0, *range(10)] and numbers.tolist() == [[row, row + 1, row + 2] for row in range(8)]
    arrays[0, 1][:] = -1
    assert arrays[1, 0].tolist() == [1, 1]


def test_from_rows_reads_a_source_a_batch_at_a_time():
    ids = Recorder(70)
    assert_serves(jaxload.from_rows(jaxload.concat([{"x": ids}])), {"x": np.arange(70)})
    assert len(ids.asked) <= 12
