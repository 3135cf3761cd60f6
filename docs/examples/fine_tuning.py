"""Tokenize JSON Lines once, pack them, and train a tiny model on the answers alone.

It needs `tokenizers` 1.0 or later. Give it a model's name on the Hugging Face Hub, or a tokenizer.json.
"""

import builtins
import inspect
import json
import os
import sys
import tempfile

import jax
import jax.numpy as jnp
import optax
from tokenizers import Tokenizer

import jaxload

name = sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2"
tokenizer = (Tokenizer.from_file(name) if os.path.exists(name) else Tokenizer.from_pretrained(name)).compile()
model_key, data_key = jax.random.split(jax.random.key(0))


def tokenize(batch):
    prompts, answers = (list(map(tokenizer.encode, batch[column])) for column in ("prompt", "answer"))
    return {
        "tokens": [prompt.ids + answer.ids for prompt, answer in zip(prompts, answers)],
        "is_answer": [[False] * len(prompt) + [True] * len(answer) for prompt, answer in zip(prompts, answers)],
    }


@jax.jit
def train_step(table, state, batch):
    def loss(table):
        tokens, segments = batch["tokens"], batch["segment_ids"]
        losses = optax.softmax_cross_entropy_with_integer_labels(table[tokens[:, :-1]] @ table.T, tokens[:, 1:])
        # A transformer would also mask its attention by segment_ids, and embed batch["positions"].
        counted = batch["is_answer"][:, 1:] & (segments[:, 1:] == segments[:, :-1])
        return (losses * counted).sum() / jnp.maximum(counted.sum(), 1)

    value, gradient = jax.value_and_grad(loss)(table)
    updates, state = optimizer.update(gradient, state)
    return table + updates, state, value


with tempfile.TemporaryDirectory() as folder:
    with open(f"{folder}/pairs.jsonl", "w") as file:  # Python's own help stands in for your examples
        for word, thing in vars(builtins).items():
            if inspect.isbuiltin(thing):
                print(json.dumps({"prompt": f"What does {word} do?\n", "answer": inspect.getdoc(thing)}), file=file)

    documents = jaxload.map_batches(jaxload.from_jsonl(f"{folder}/pairs.jsonl"), tokenize)
    rows = jaxload.pack(jaxload.cache(documents, f"{folder}/tokens"), 128, split=True)
    packed = rows[:]
    print(f"{len(documents)} documents in {len(rows)} rows, {(packed['segment_ids'] > 0).mean():.1%} full")

    table, optimizer = 0.1 * jax.random.normal(model_key, (packed["tokens"].max() + 1, 16)), optax.adam(0.05)
    state = optimizer.init(table)
    for step, batch in enumerate(jaxload.step_iter(data_key, rows, 4, num_steps=31)):
        table, state, loss = train_step(table, state, batch)
        if step % 10 == 0:
            print(f"Step {step}: loss {loss:.2f}")
