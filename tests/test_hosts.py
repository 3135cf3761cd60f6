import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest


def start(program, count, folder, **environment):
    """Run a function of host_programs.py on real processes, and give their exit codes and output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, Path(__file__).with_name("host_programs.py"), program, str(port)]
    with tempfile.TemporaryDirectory() as logs:
        processes = []
        for index in range(count):
            with open(f"{logs}/{index}", "w") as log:
                arguments = [*command, str(index), str(count), folder]
                processes.append(subprocess.Popen(arguments, stdout=log, stderr=log, env=os.environ | environment))
        try:
            return [(process.wait(300), Path(f"{logs}/{index}").read_text()) for index, process in enumerate(processes)]
        finally:
            for process in processes:
                process.kill()


def results(programs, count, folder):
    """For each program, what each process returned."""
    outcomes = start(programs, count, folder)
    assert not any(code for code, _ in outcomes), "\n".join(log[-3000:] for _, log in outcomes)
    each = [json.JSONDecoder().raw_decode(log.partition("RESULT ")[2])[0] for _, log in outcomes]
    return {name: [found[name] for found in each] for name in each[0]}


def write(folder, sizes):
    folder.mkdir(exist_ok=True)
    for index, size in enumerate(sizes):
        (folder / f"{index}.txt").write_text("".join(f"{sum(sizes[:index]) + row}\n" for row in range(size)))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Starting processes is what takes the time, so each number of them runs several programs."""
    folder = tmp_path_factory.mktemp("hosts")
    write(folder / "even", [3] * 8), write(folder / "one", [30]), write(folder / "uneven", [1, 0, 20, 2, 0, 7])
    alone = results("topologies,heavy,training", 1, folder)
    two = results("topologies,heavy,refusals,hiccup,caching", 2, folder)
    assert all(code for code, _ in start("training", 2, folder, KILL="1"))
    return alone, two, results("topologies,streams,training", 4, folder), results("training", 1, folder)


pytestmark = pytest.mark.xdist_group("hosts")


def test_any_number_of_hosts_gives_the_same_batches(runs):
    (alone,), two, four = (run["topologies"] for run in runs[:3])
    assert alone["line, numpy"] == alone["model across hosts, spread"] == alone["data across hosts, local"]
    assert two + four == [alone] * 6


def test_workers_and_bad_rows_on_each_host(runs):
    ((items, cursor),) = runs[0]["heavy"]
    assert runs[1]["heavy"] == [[items, cursor]] * 2 and sum(sum(mask) for _, mask in items) == 23


def test_processes_that_disagree_all_get_an_error(runs):
    first, second = runs[1]["refusals"]
    expected = {"neither": "same rows", "both": "leave shard out", "key": "on the key", "length": "data length"}
    for name, words in {**expected, "epoch": "steps to take", "scan": "steps to take"}.items():
        assert words in first[name] and words in second[name]
    assert "Process 1 refused" in first["one fails"] and "65 rows" in second["one fails"]
    assert (first["agreed"], first["own slice"], second["own slice"]) == (None, [0, 1], [2, 3])


def test_one_hosts_retry_hangs_nobody(runs):
    assert runs[1]["hiccup"] == [[50, True, 0]] * 2


def test_hosts_share_the_building_of_a_cache(runs):
    (rows, first), (same, second) = runs[1]["caching"]
    assert rows == same == list(range(24)) and (first[0], second[0]) == (0, 4)
    assert set(first + second) == set(range(8)) and len(first + second) < 16


def test_streams_hang_no_host_and_lose_no_row(runs):
    for result in runs[2]["streams"]:
        assert len(result) == 4
        for steps in result.values():
            assert len(steps) == 8 and {row for batch, _ in steps for row in batch} == set(range(30))
            assert all(batch[start:][: len(rows)] == rows for batch, shards in steps for start, rows in shards)


def test_killed_on_two_hosts_and_resumed_on_four_and_one(runs):
    (unbroken,) = runs[0]["training"]
    assert len(unbroken) == 15 and runs[2]["training"] + runs[3]["training"] == [unbroken[7:]] * 5


@pytest.mark.parametrize("environment", [{}, {"KILL": "1"}], ids=["raises", "is killed"])
def test_one_failing_process_ends_the_others(tmp_path, environment):
    outcomes = start("failing", 2, tmp_path, **environment)
    assert all(code and "RESULT" not in log.replace('"RESULT"', "") for code, log in outcomes)
    assert environment or "ZeroDivisionError" in outcomes[1][1]
