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


def results(program, count, folder):
    outcomes = start(program, count, folder)
    assert not any(code for code, _ in outcomes), "\n".join(log[-3000:] for _, log in outcomes)
    return [json.JSONDecoder().raw_decode(log.partition("RESULT ")[2])[0] for _, log in outcomes]


def test_any_number_of_hosts_gives_the_same_batches(tmp_path):
    (alone,) = results("topologies", 1, tmp_path)
    assert alone["line, numpy"] == alone["model across hosts, spread"] == alone["data across hosts, local"]
    for count in 2, 4:
        assert results("topologies", count, tmp_path) == [alone] * count


def test_processes_that_disagree_all_get_an_error(tmp_path):
    first, second = results("refusals", 2, tmp_path)
    expected = {"neither": "same rows", "both": "leave shard out", "key": "on the key", "length": "data length"}
    for name, words in {**expected, "epoch": "steps to take", "scan": "steps to take"}.items():
        assert words in first[name] and words in second[name]
    assert "Process 1 refused" in first["one fails"] and "65 rows" in second["one fails"]
    assert (first["agreed"], first["own slice"], second["own slice"]) == (None, [0, 1], [2, 3])


@pytest.mark.parametrize("sizes", [[30], [1, 0, 20, 2, 0, 7]])
def test_streams_hang_no_host_and_lose_no_row(tmp_path, sizes):
    for index, size in enumerate(sizes):
        (tmp_path / f"{index}.txt").write_text("".join(f"{sum(sizes[:index]) + row}\n" for row in range(size)))
    for result in results("streams", 4, tmp_path):
        for steps in result.values():
            assert len(steps) == 8 and {row for batch, _ in steps for row in batch} == set(range(30))
            assert all(batch[start:][: len(rows)] == rows for batch, shards in steps for start, rows in shards)


def test_killed_on_two_hosts_and_resumed_on_four_and_one(tmp_path):
    (unbroken,) = results("training", 1, tmp_path)
    assert all(code for code, _ in start("training", 2, tmp_path, KILL="1"))
    assert len(unbroken) == 15
    for count in 4, 1:
        assert results("training", count, tmp_path) == [unbroken[7:]] * count


@pytest.mark.parametrize("environment", [{}, {"KILL": "1"}], ids=["raises", "is killed"])
def test_one_failing_process_ends_the_others(tmp_path, environment):
    outcomes = start("failing", 2, tmp_path, **environment)
    assert all(code and "RESULT" not in log.replace('"RESULT"', "") for code, log in outcomes)
    assert environment or "ZeroDivisionError" in outcomes[1][1]
