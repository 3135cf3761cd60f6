"""Pretrain a bigram model on a changing mixture of token files, stop, and resume on another number of shards."""

import email
import json
import logging
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxload

LENGTH, BATCH, STEPS = 64, 32, 60
key = jax.random.key(0)


@jax.jit
def train_step(logits, tokens):
    def loss(logits):
        return optax.softmax_cross_entropy_with_integer_labels(logits[tokens[:, :-1]], tokens[:, 1:]).mean()

    value, gradient = jax.value_and_grad(loss)(logits)
    return logits - 50 * gradient, value


def train(data, logits, shards, stop, resume):
    """Each shard would be a host. Here one process plays them all, and joins their slices."""
    hosts = [
        jaxload.step_iter(key, data, BATCH, num_steps=stop, shard=(i, shards), resume=resume) for i in range(shards)
    ]
    for slices in zip(*hosts):
        logits, loss = train_step(logits, jnp.concatenate(slices))
    print(f"{shards} shards, up to step {stop}: loss {loss:.4f}")
    return logits, json.dumps(hosts[0].cursor)


with tempfile.TemporaryDirectory() as folder:
    sets = []
    for package in email, logging, json:  # the bytes of Python's own source stand in for tokens
        for source in Path(package.__file__).parent.glob("*.py"):
            np.fromfile(source, np.uint8).astype(np.uint16).tofile(f"{folder}/{package.__name__}-{source.stem}.bin")
        tokens = jaxload.from_tokens(f"{folder}/{package.__name__}-*.bin", np.uint16)
        sets.append(jaxload.windows(tokens, LENGTH + 1, stride=LENGTH))  # one more token, for the last target
    data = jaxload.mix(sets, {0: [0.7, 0.2, 0.1], 40 * BATCH: [0.1, 0.1, 0.8]})

    untrained = jnp.zeros((256, 256))
    unbroken, _ = train(data, untrained, shards=1, stop=STEPS, resume=0)
    halfway, cursor = train(data, untrained, shards=2, stop=25, resume=0)
    resumed, _ = train(data, halfway, shards=4, stop=STEPS, resume=json.loads(cursor))
    print("The resumed run equals the unbroken one:", bool((resumed == unbroken).all()))
