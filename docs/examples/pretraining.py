"""Pretrain from compressed JSON Lines in S3: filter, tokenize, mix, train on two processes, die, and resume on one.

`python pretraining.py s3://BUCKET/FOLDER` writes a small corpus there, and then its caches and checkpoints. The usual
AWS_* variables give the keys and the endpoint. A local folder serves too. It needs `tokenizers` 1.0 or later.
"""

import argparse
import email
import json
import logging
import socket
import subprocess
import sys
import unittest
from pathlib import Path

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tokenizers import Tokenizer

import jaxload

LENGTH, BATCH, STEPS, WORDS, END_OF_TEXT = 32, 4, 20, 50_257, 50_256
SETS = {"email": email, "logging": logging, "unittest": unittest}
# The mixture changes after ten steps, when a third set joins.
WEIGHTS = {0: {"email": 3, "logging": 1}, 10 * BATCH: {"email": 1, "logging": 1, "unittest": 2}}
tokenizer = Tokenizer.from_pretrained("openai-community/gpt2").compile()


def tokenize_file(file):
    """This runs once for each file, in whichever process gets to it first."""
    texts = jaxload.from_jsonl(file, ["text"])["text"]
    kept = jaxload.where(texts, lambda texts: np.array([len(text) >= 100 for text in texts]))
    return jaxload.map_batches(kept, lambda texts: [[*tokenizer.encode(text).ids, END_OF_TEXT] for text in texts])


def corpus(root):
    sets = {}
    for name in SETS:
        documents = jaxload.cache_files(f"{root}/{name}/*.json.gz", tokenize_file, f"{root}/tokens/{name}")
        sets[name] = jaxload.concat_split(documents, LENGTH + 1, overlap=1)  # one more token, for the last target
    return jaxload.mix(sets, WEIGHTS)


@jax.jit
def train_step(table, checksum, batch):
    """A bigram model stands in for yours. The checksum of all tokens so far is only there to compare runs."""
    tokens, segments = batch["tokens"], batch["segment_ids"]

    def loss(table):
        losses = optax.softmax_cross_entropy_with_integer_labels(table[tokens[:, :-1]] @ table.T, tokens[:, 1:])
        return losses.mean(where=(segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0))

    value, gradient = jax.value_and_grad(loss)(table)
    return table - 0.1 * jnp.sign(gradient), 31 * checksum + (tokens.ravel() * jnp.arange(tokens.size)).sum(), value


def train(root, run):
    """Every process makes the same calls. They share the tokenizing, and each fetches only its own rows."""
    table = np.random.default_rng(0).normal(0, 0.1, (WORDS, 4)).astype(np.float32)
    checksum, cursor, step = np.int32(0), jaxload.Cursor(), 0
    storage, checkpoint = fsspec.url_to_fs(f"{root}/{run}.npz")
    if storage.exists(checkpoint):
        with storage.open(checkpoint) as file:
            table, checksum, cursor, step = np.load(file).values()
        print(f"Going on from step {step}, on {jax.process_count()} process")

    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
    batches = jaxload.step_iter(
        jax.random.key(0), corpus(root), BATCH, num_steps=STEPS, sharding=sharding, resume=cursor
    )
    for batch in batches:
        table, checksum, loss = jax.block_until_ready(train_step(table, checksum, batch))
        step = step + 1
        if step % 5 == 0 and jax.process_index() == 0:
            with storage.transaction, storage.open(checkpoint, "wb") as file:
                np.savez(file, table, checksum, batches.cursor, step)
            print(f"{run}: saved step {step}, loss {loss:.2f}", flush=True)
    return int(checksum)


def write_corpus(root):
    """Paragraphs of Python's own source stand in for the web."""
    for name, package in SETS.items():
        for source in sorted(Path(package.__file__).parent.glob("*.py"), key=lambda path: path.stat().st_size)[-3:]:
            with fsspec.open(f"{root}/{name}/{source.stem.strip('_')}.json.gz", "wt", compression="gzip") as file:
                file.writelines(json.dumps({"text": text}) + "\n" for text in source.read_text("utf-8").split("\n\n"))


def start_two_and_kill_them(root):
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = [sys.executable, __file__, root, "--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--process"]
    processes = [subprocess.Popen([*command, index], stdout=subprocess.PIPE, text=True) for index in "01"]
    try:
        print(next(line for line in processes[0].stdout if "saved" in line).strip(), "on 2 processes. Killing them.")
    finally:
        for process in reversed(processes):
            process.kill()
            process.communicate()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("root")
parser.add_argument("--coordinator")
parser.add_argument("--process", type=int)
root, address, index = vars(parser.parse_args()).values()
jax.config.update("jax_platforms", "cpu")
if address:
    # On a cluster, jax.distributed.initialize() finds all this by itself.
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    train(root, "broken")
else:
    write_corpus(root)
    start_two_and_kill_them(root)
    print("The resumed run saw the tokens of the unbroken one:", train(root, "broken") == train(root, "unbroken"))
