"""Pack chosen and rejected answers side by side, and train on each pair's margin, as DPO does."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxload

LENGTH, WORDS = 64, 20
rng, key = np.random.default_rng(0), jax.random.key(0)


def answer(words):
    return rng.integers(1, words, rng.integers(4, 30))


# Your tokenized pairs go here. In these, only rejected answers use the second half of the words.
pairs = jaxload.from_rows([{"chosen": answer(WORDS // 2), "rejected": answer(WORDS)} for _ in range(500)], ragged=True)
rows = jaxload.pack(pairs, {"chosen": LENGTH, "rejected": LENGTH}, key=key)


def log_ratio(logits, batch, side):
    """Each answer's log probability, less that under a uniform reference model. A pair has one id on both sides."""
    answers = batch[f"{side}_segment_ids"][..., None] == jnp.arange(1, LENGTH + 1)
    tokens = jax.nn.log_softmax(logits)[batch[side]] + jnp.log(WORDS)
    return (tokens[..., None] * answers).sum(1), answers.any(1)


@jax.jit
def train_step(logits, batch):
    def loss(logits):
        (chosen, present), (rejected, _) = (log_ratio(logits, batch, side) for side in ("chosen", "rejected"))
        return -jax.nn.log_sigmoid(0.1 * (chosen - rejected)).mean(where=present)

    value, gradient = jax.value_and_grad(loss)(logits)
    return logits - 5 * gradient, value


print(f"{len(pairs)} pairs in {len(rows)} rows")
logits = jnp.zeros(WORDS)
for step, batch in enumerate(jaxload.step_iter(key, rows, 16, num_steps=41)):
    logits, loss = train_step(logits, batch)
    if step % 20 == 0:
        print(f"Step {step}: loss {loss:.2f}")
