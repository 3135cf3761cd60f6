import itertools
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import flat, mesh, threads_left
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxload
from jaxload import testing

KEY = jax.random.key(4)


@given(st.integers(1, 40), st.integers(1, 40))
def test_split_shard(n, count):
    if n < count:
        with pytest.raises(ValueError, match=f"{n} items cannot fill {count}"):
            jaxload.split_shard(range(n), 0, count)
    else:
        shares = [jaxload.split_shard(range(n), index, count) for index in range(count)]
        assert list(itertools.chain(*shares)) == list(range(n)) and {len(s) - n // count for s in shares} <= {0, 1}


@given(st.integers(0, 60), st.integers(1, 70))
def test_buffer_shuffle(n, size):
    rows = list(jaxload.buffer_shuffle(KEY, iter(range(n)), size, epoch=0))
    assert sorted(rows) == list(range(n)) and all(row < place + size for place, row in enumerate(rows))
    assert rows == list(jaxload.buffer_shuffle(KEY, range(n), size, epoch=0))


@pytest.mark.parametrize(("size", "orders"), [(9, 24), (2, 8)])
def test_buffer_shuffle_is_uniform_over_the_orders_it_can_reach(size, orders):
    drawn = [list(jaxload.buffer_shuffle(KEY, range(4), size, epoch=epoch)) for epoch in range(1200)]
    counts = np.unique(drawn, axis=0, return_counts=True)[1]
    assert len(counts) == orders and stats.chisquare(counts).pvalue > 1e-3


def test_buffer_shuffle_passes_an_error_on():
    with pytest.raises(ZeroDivisionError):
        list(jaxload.buffer_shuffle(KEY, (1 / x for x in [1, 2, 3, 0]), 2, epoch=0))


def write(folder, sizes):
    """Files of consecutive numbers."""
    for index, numbers in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        (folder / f"{index:02}.txt").write_text("".join(f"{number}\n" for number in numbers))
    return folder


def numbers(path):
    return map(int, Path(path).read_text().split())


def test_a_pass_has_every_row_once_whatever_the_threads(tmp_path):
    write(tmp_path, [299, 1, 5, 70, 1, 200, 24])
    options = {"buffer_size": 50, "epoch": 0}
    passes = [
        flat(jaxload.stream_iter(KEY, tmp_path, 32, threads=t, **options)).astype(int).tolist() for t in (0, 1, 5)
    ]
    assert passes[0] == passes[1] == passes[2] and sorted(passes[0]) == list(range(600)) != passes[0]
    twice = flat(jaxload.stream_iter(KEY, tmp_path, 40, read=numbers, num_steps=30, **options)).tolist()
    assert twice[:600] == passes[0] != twice[600:] and sorted(twice[600:]) == list(range(600))
    assert flat(jaxload.stream_iter(KEY, tmp_path, 32, read=numbers, buffer_size=50, epoch=1)).tolist() not in (
        twice[:600],
        twice[600:],
    )


def test_unshuffled_files_come_in_order(tmp_path):
    assert flat(
        jaxload.stream_iter(None, write(tmp_path, [3, 9, 0, 2, 4]), 4, read=numbers, shuffle=False)
    ).tolist() == list(range(18))


@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=7).filter(any), st.integers(1, 5), st.sampled_from([None, numbers])
)
def test_shards_lose_no_row(tmp_path_factory, sizes, count, read):
    folder = write(tmp_path_factory.mktemp("stream"), sizes)
    options = {"epoch": 0, "num_steps": 21, "buffer_size": 3, "read": read}
    shards = [
        flat(jaxload.stream_iter(KEY, folder, 2 * count, shard=(i, count), **options)).astype(int) for i in range(count)
    ]
    assert {len(shard) for shard in shards} == {42} and set(np.concatenate(shards)) == set(range(sum(sizes)))
    if sum(sizes) >= count and (read is None or all(sizes)):  # else some shard has no rows of its own
        assert sum(len(set(shard)) for shard in shards) == sum(sizes)


@pytest.mark.parametrize("options", [{}, {"last_batch": "drop"}, {"last_batch": "pad"}, {"num_steps": 5}])
def test_streams_resume(tmp_path, options):
    write(tmp_path, [4, 7])
    options = {"read": numbers, "buffer_size": 4, "transform": lambda key, x: x + jax.random.uniform(key), **options}
    testing.assert_resumes_exactly(
        lambda resume: [jaxload.stream_iter(KEY, tmp_path, 3, epoch=e, resume=resume, **options) for e in range(2)]
    )


def test_streams_on_devices(tmp_path):
    sharding = jax.NamedSharding(mesh("explicit"), jax.P("d"))
    options = {"host_transform": lambda _, line: int(line), "sharding": sharding, "epoch": 0}
    batches = jaxload.stream_iter(KEY, write(tmp_path, [10]), 8, last_batch="pad", **options)
    items = list(batches)
    assert {leaf.sharding for leaf in jax.tree.leaves([items, batches.spec])} == {sharding}
    testing.assert_every_row_once(items, range(10), padded=True)
    with pytest.raises(ValueError, match='"pad"'):
        jaxload.stream_iter(KEY, tmp_path, 8, **options)


def test_bad_streams(tmp_path):
    write(tmp_path, [0])
    assert list(jaxload.stream_iter(KEY, tmp_path, 2, epoch=0)) == []
    with pytest.raises(ValueError, match="no rows"):
        list(jaxload.stream_iter(KEY, tmp_path, 2, epoch=0, num_steps=1))
    with pytest.raises(ValueError, match="num_steps"):
        jaxload.stream_iter(KEY, tmp_path, 2, epoch=0, shard=(0, 2))
    cursor = jaxload.stream_iter(KEY, write(tmp_path, [5]), 2, epoch=0).cursor
    with pytest.raises(ValueError, match="another key"):
        jaxload.stream_iter(KEY, tmp_path, 2, epoch=0, shard=(0, 2), num_steps=1, resume=cursor)
    with pytest.raises(ZeroDivisionError, match=r"00\.txt"):
        list(jaxload.stream_iter(KEY, tmp_path, 2, epoch=0, read=lambda path: (1 / x for x in numbers(path))))


def test_an_abandoned_stream_leaves_no_thread(tmp_path):
    write(tmp_path, [3] * 6)
    next(jaxload.stream_iter(KEY, tmp_path, 2, epoch=0, num_steps=10**6, read=lambda _: itertools.count()))
    assert not threads_left()


def test_rows_are_safe_from_a_reader_that_reuses_and_a_transform_that_changes_them(tmp_path):
    def read(path, scratch=np.zeros(1)):  # noqa: B008
        for scratch[0] in numbers(path):
            yield {"x": scratch}

    def tenfold(_, row):
        row["x"] *= 10
        return row.pop("x")

    options = {"shuffle": False, "read": read, "host_transform": tenfold, "last_batch": "pad"}
    assert (
        flat(jaxload.stream_iter(None, write(tmp_path, [5]), 4, **options))[0].ravel().tolist()
        == [0, 10, 20, 30] + [40] * 4
    )


def test_a_run_can_be_made_longer_from_its_cursor(tmp_path):
    short = jaxload.stream_iter(KEY, write(tmp_path, [9]), 2, epoch=0, num_steps=5)
    first, rest = list(short), jaxload.stream_iter(KEY, tmp_path, 2, epoch=0, num_steps=8, resume=short.cursor)
    assert flat([*first, *rest]).tolist() == flat(jaxload.stream_iter(KEY, tmp_path, 2, epoch=0, num_steps=8)).tolist()


def test_the_batches_before_a_fault_arrive(tmp_path):
    batches = jaxload.stream_iter(
        None, write(tmp_path, [99]), 4, shuffle=False, read=lambda p: (1 / (x - 50) for x in numbers(p))
    )
    with pytest.raises(ZeroDivisionError):
        list(batches)
    assert batches.stats.batches == 12


def test_an_epoch_goes_on_where_the_last_one_stopped(tmp_path):
    opened = []

    def read(path):
        opened.append(path)
        return numbers(path)

    options = {"read": read, "num_steps": 5, "buffer_size": 9}
    epochs = [
        flat(jaxload.stream_iter(KEY, write(tmp_path, [200]) if not e else tmp_path, 4, epoch=e, **options))
        for e in range(25)
    ]
    assert sorted(np.concatenate(epochs[:10])) == sorted(np.concatenate(epochs[10:20])) == list(range(200))
    assert len(opened) == 25 + 3  # once an epoch for the spec, and once a pass: no epoch replays the ones before it
    for epoch in 3, 24:
        assert flat(jaxload.stream_iter(KEY, tmp_path, 4, epoch=epoch, **options)).tolist() == epochs[epoch].tolist()


@pytest.mark.parametrize(("sizes", "epochs"), [([1500, 500], 1), ([400] * 3, 1), ([30, 900, 1, 70, 500, 11, 88], 2)])
@pytest.mark.parametrize("large", [False, True])
def test_shards_of_uneven_files_come_to_every_row(tmp_path, monkeypatch, sizes, epochs, large):
    monkeypatch.setattr("jaxload._plan.interleave._CHEAP_BYTES", 0 if large else 2**30)
    for index, rows in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        (tmp_path / f"{index}.txt").write_text("".join(f"{row:04}\n" for row in rows))
    options, epochs = {"num_steps": sum(sizes) // 100, "buffer_size": 50}, epochs + (large and sizes[0] == 1500)
    shards = [
        {
            row
            for e in range(epochs)
            for row in flat(jaxload.stream_iter(KEY, tmp_path, 100, epoch=e, shard=(i, 2), **options))
        }
        for i in range(2)
    ]
    assert len(shards[0] | shards[1]) == sum(sizes) and not shards[0] & shards[1]


def test_a_cursor_tells_apart_files_of_one_name_and_size(tmp_path):
    paths = [tmp_path / folder / "x.txt" for folder in "ab"]
    for path in paths:
        path.parent.mkdir()
        path.write_text(f"{path.parent.name}\n" * 4)
    batches = jaxload.stream_iter(None, paths, 2, shuffle=False)
    next(batches)
    with pytest.raises(ValueError, match="another key"):
        jaxload.stream_iter(None, paths[::-1], 2, shuffle=False, resume=batches.cursor)
    for cursor in batches.cursor, (0, 2, 269522238):  # the second as release 0.1 stored it
        assert "".join(flat(jaxload.stream_iter(None, paths, 2, shuffle=False, resume=cursor))) == "aabbbb"


def test_a_cursor_in_a_later_epoch_holds_only_for_epochs_of_that_length(tmp_path):
    (tmp_path / "x.txt").write_text("\n".join(map(str, range(1000))))

    def stream(size, steps, resume=0):
        return jaxload.stream_iter(None, tmp_path, size, epoch=1, num_steps=steps, shuffle=False, resume=resume)

    next(batches := stream(10, 6))
    assert next(stream(10, 6, batches.cursor))[0] == next(stream(5, 12, batches.cursor))[0] == "70"
    for size, steps in (20, 6), (10, 8):
        with pytest.raises(ValueError, match="another key, data length or order"):
            stream(size, steps, batches.cursor)


def test_slow_files_are_read_at_once_unless_there_is_one_thread(tmp_path):
    for number in range(24):
        (tmp_path / f"{number:02}").write_text("x")

    def read(path):
        inside.append(path)
        time.sleep(0.02)
        most.append(len(inside))
        inside.remove(path)
        yield int(Path(path).name)

    found = []
    for threads in 1, 4:
        inside, most = [], []
        found.append(flat(jaxload.stream_iter(KEY, tmp_path, 2, epoch=0, read=read, threads=threads)).tolist())
        assert (max(most) > 1) == (threads > 1)
    assert found[0] == found[1] and not threads_left()


@pytest.mark.parametrize("read", [pd.read_csv, lambda path: pd.read_csv(path).to_dict("list"), str])
def test_a_reader_that_gives_no_rows_is_refused(tmp_path, read):
    (path := tmp_path / "a.csv").write_text("x,y\n1,2\n")
    with pytest.raises(TypeError, match="read must yield rows"):
        list(jaxload.stream_iter(None, path, 2, read=read, shuffle=False))


@given(st.integers(0, 5), st.integers(1, 12), st.integers(1, 6), st.booleans())
def test_epochs_of_another_size_go_on_at_the_very_next_row(tmp_path_factory, taken, size, steps, shuffle):
    (path := tmp_path_factory.mktemp("stream") / "a.txt").write_text("".join(f"{row}\n" for row in range(97)))

    def epoch(size, steps, number=0, resume=0):
        options = {"epoch": number, "num_steps": steps, "resume": resume, "shuffle": shuffle, "buffer_size": 7}
        return jaxload.stream_iter(KEY, path, size, **options)

    first = epoch(10, 5)
    rows = [row for batch in itertools.islice(first, taken) for row in batch]
    cursor, last = first.cursor, 10 * taken // (size * steps) + 1
    for number in range(last + 1):
        batches = epoch(size, steps, number, cursor)
        rows += [row for batch in batches for row in batch]
    rows += [
        row for number in (last, last + 1) for batch in epoch(size, steps, number, batches.cursor) for row in batch
    ]
    assert len(rows) >= (last + 2) * size * steps and rows == next(epoch(len(rows), 1)).tolist()


@pytest.mark.parametrize("items", ["data/*.gz", Path("data"), (np.ones(4), np.ones(4))])
def test_split_shard_refuses_a_pattern_and_a_tuple_of_leaves(items):
    with pytest.raises(TypeError, match="split_shard"):
        jaxload.split_shard(items, 0, 2)


@pytest.mark.parametrize(("before", "after"), [(None, 10), (10, None)])
def test_num_steps_cannot_come_or_go_after_epoch_0(tmp_path, before, after):
    (path := tmp_path / "a.txt").write_text("a\n" * 50)
    next(batches := jaxload.stream_iter(KEY, path, 5, epoch=1, num_steps=before))
    with pytest.raises(ValueError, match="num_steps"):
        jaxload.stream_iter(KEY, path, 5, epoch=1, num_steps=after, resume=batches.cursor)
