"""Train a small classifier on scikit-learn's digits, or on Fashion-MNIST when given the folder of its .gz files."""

import gzip
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from tqdm import tqdm

import jaxload

EPOCHS, BATCH = 20, 128
split_key, model_key, data_key = jax.random.split(jax.random.key(0), 3)


def fashion_mnist(folder, part):
    def read(name, offset):
        return np.frombuffer(
            gzip.decompress(Path(folder, f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, -1, offset
        )

    return read("images-idx3", 16).reshape(-1, 784), read("labels-idx1", 8)


if len(sys.argv) > 1:
    train, test = fashion_mnist(sys.argv[1], "train"), fashion_mnist(sys.argv[1], "t10k")
    pixels, brightest = 784, 255
else:
    train, test = jaxload.split_rows(split_key, load_digits(return_X_y=True), [0.8, 0.2])
    pixels, brightest = 64, 16


def predict(params, images):
    (w1, b1), (w2, b2) = params
    return jax.nn.relu(images / brightest @ w1 + b1) @ w2 + b2


@jax.jit
def train_step(params, state, images, labels):
    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(predict(params, images), labels.astype(int)).mean()

    updates, state = optimizer.update(jax.grad(loss)(params), state, params)
    return optax.apply_updates(params, updates), state


params = [
    (jax.nn.initializers.he_normal()(key, shape), jnp.zeros(shape[1]))
    for key, shape in zip(jax.random.split(model_key), [(pixels, 256), (256, 10)])
]
steps = EPOCHS * len(jaxload.epoch_iter(data_key, train, BATCH, epoch=0))
optimizer = optax.adamw(optax.cosine_decay_schedule(5e-3, steps))
state = optimizer.init(params)

with tqdm(total=steps, unit="batch") as bar:
    for epoch in range(EPOCHS):
        for images, labels in jaxload.epoch_iter(data_key, train, BATCH, epoch=epoch):
            params, state = train_step(params, state, images, labels)
            bar.update()

# Padding gives every batch one shape, and the mask keeps the count exact.
right = total = 0
for (images, labels), mask in jaxload.epoch_iter(None, test, BATCH, shuffle=False, last_batch="pad"):
    right += int(((predict(params, images).argmax(-1) == labels) & mask).sum())
    total += int(mask.sum())
print(f"Test accuracy: {right}/{total} = {right / total:.2%}")
