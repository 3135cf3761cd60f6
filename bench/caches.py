"""Building and opening caches."""

import json
import os
import pydoc_data.topics
import shutil
import subprocess
import sys
import time

import datasets
import numpy as np
import pyarrow.json
from tokenizers import Tokenizer

import jaxload
from bench.harness import DATA, KEY, Peak, figure, prepared, timed


def corpus(files=8, documents=4000):
    """English prose from Python's own manual, in documents of about 2 kB."""

    def write(to):
        words, rng = " ".join(pydoc_data.topics.topics.values()).split(), np.random.default_rng(0)
        for file in range(files):
            spans = zip(rng.integers(0, len(words) - 600, documents), rng.integers(50, 600, documents))
            lines = (json.dumps({"text": " ".join(words[start : start + count])}) for start, count in spans)
            (to / f"{file}.jsonl").write_text("\n".join(lines))

    return sorted(prepared("corpus", write).iterdir())


def tokenizing():
    yield from map(_tokenizing, ["openai-community/gpt2", "google-t5/t5-small"])


def _tokenizing(name):
    datasets.disable_progress_bars()
    files, tokenizer = corpus(), Tokenizer.from_pretrained(name).compile()
    texts = [json.loads(line)["text"] for file in files for line in file.read_text().split("\n")]

    def encode(batch):
        return [np.from_dlpack(each.ids_dlpack) for each in tokenizer.encode_batch(list(batch))]

    def fresh():
        shutil.rmtree(DATA / "tokenized", ignore_errors=True)
        return DATA / "tokenized"

    def with_jaxload(_):
        def prepare(file):
            return jaxload.map_batches(jaxload.from_jsonl(file, index=DATA / "tokenized/indexes")["text"], encode)

        jaxload.cache_files(files, prepare, fresh() / "cache")

    def with_datasets(_):
        rows = datasets.Dataset.from_json(list(map(str, files)), cache_dir=fresh())
        rows.map(lambda batch: {"ids": encode(batch["text"])}, batched=True, remove_columns="text")

    def alone(_):
        for start in range(0, len(texts), 1024):
            encode(texts[start : start + 1024])

    def parsing(_):
        for file in files:
            encode(pyarrow.json.read_json(file)["text"].to_pylist())

    times = timed({"jaxload": with_jaxload, "alone": alone, "parsing": parsing, "datasets": with_datasets})
    tokens = sum(map(len, encode(texts)))
    return (
        f"Tokenizing JSON Lines into a cache, with `{name}`",
        f"{figure(tokens / times['jaxload'] / 1e6)} M tokens/s: {times['alone'] / times['jaxload']:.0%} of the "
        f"tokenizer alone, {times['parsing'] / times['jaxload']:.0%} of parsing and tokenizing, "
        f"{times['datasets'] / times['jaxload']:.1f}× `datasets.map`",
    )


KILLED = """
import os, sys, jaxload
def prepare(file):
    print(file, flush=True)
    if file.endswith("90.txt") and "KILL" in os.environ:
        os.kill(os.getpid(), 9)
    return jaxload.from_lines(file, index=sys.argv[2] + "-indexes")
jaxload.cache_files(sys.argv[1], prepare, sys.argv[2], version=1)
"""


def killed():
    inputs = prepared(
        "lines", lambda to: [(to / f"{file:02}.txt").write_text(f"{file}\n" * 1000) for file in range(100)]
    )
    shutil.rmtree(DATA / "killed", ignore_errors=True)
    command = [sys.executable, "-c", KILLED, inputs, DATA / "killed"]
    runs = (subprocess.run(command, capture_output=True, env=os.environ | extra) for extra in ({"KILL": "1"}, {}, {}))
    first, second, third = (set(run.stdout.split()) for run in runs)
    yield "A build of 100 files, killed at the 91st", f"files read twice: {len(first & second)}"
    yield "Opening the finished cache", f"input files read: {len(third)}"


def many_parts(parts=10_000, documents=10**6):
    """One real part, listed under many names, each a link to its files."""

    def write(to):
        rows = jaxload.map_batches(np.ones((documents, 8), np.int32), list)
        (to / "input").write_text("a")
        jaxload.cache_files([to / "input"], lambda _: rows, to / "cache")
        manifest = json.loads((to / "cache/jaxload-cache.json").read_text())
        (record,), files = manifest["parts"], list((to / "cache/parts").glob("*.npy"))
        manifest |= {"rows": parts * documents, "parts": [record | {"name": f"{part:032x}"} for part in range(parts)]}
        for each in manifest["parts"]:
            for file in files:
                os.link(file, file.with_name(file.name.replace(record["name"], each["name"])))
        (to / "cache/jaxload-cache.json").write_text(json.dumps(manifest))

    folder = prepared("many-parts", write)
    with Peak() as peak:
        start = time.perf_counter()
        next(jaxload.step_iter(KEY, jaxload.concat_split(jaxload.from_cache(folder / "cache"), 2049, overlap=1), 64))
        seconds = time.perf_counter() - start
    yield "Opening 10,000 parts with 10^10 documents, to a first batch", f"{seconds:.2f} s, {peak.mb:.0f} MB"


PARTS = many_parts, tokenizing, killed
