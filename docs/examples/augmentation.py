"""The usual ImageNet recipe: random resized crops, flips and mixup, and then an exact evaluation.

`python augmentation.py ROOT` reads ROOT/train and ROOT/val, which have a subfolder for each class. Without ROOT, it
cuts a small data set out of two photos.
"""

import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from PIL import Image
from sklearn.datasets import load_sample_images

import jaxload

SIZE, BATCH, EPOCHS = (224, 224), 32, 3
key, optimizer = jax.random.key(0), optax.adam(0.02)


def crop_and_flip(rng, example):
    return jaxload.image.random_resized_crop(rng, example["image"], SIZE), example["label"]


def centre_crop(example):
    return jaxload.image.decode(example["image"], SIZE, fraction=0.875), example["label"]


def predict(weights, images):
    """A stand-in for your network: a linear model of the mean colours of 16 patches."""
    patches = images.reshape(len(images), 4, SIZE[0] // 4, 4, SIZE[1] // 4, 3).mean((2, 4))
    return (patches.reshape(len(images), -1) / 255 - 0.5) @ weights


@jax.jit
def train_step(weights, state, images, targets):
    gradient = jax.grad(lambda weights: optax.softmax_cross_entropy(predict(weights, images), targets).mean())(weights)
    updates, state = optimizer.update(gradient, state)
    return weights + updates, state


def main(root):
    # Rows stay JPEG bytes until they are cropped, and reach the device as uint8.
    train = jaxload.from_images(f"{root}/train", decode=False)
    val = jaxload.map_rows(jaxload.from_images(f"{root}/val", classes=train.classes, decode=False), centre_crop)

    def mixup(key, batch, step):
        """Blend each example with its neighbour, which the shuffle has made a random one."""
        share, (images, labels) = jax.random.beta(key, 0.2, 0.2), batch
        pair = images, jax.nn.one_hot(labels, len(train.classes))
        return jax.tree.map(lambda x: share * x + (1 - share) * jnp.roll(x, 1, axis=0), pair)

    weights = jnp.zeros((48, len(train.classes)))
    state = optimizer.init(weights)
    for epoch in range(EPOCHS):
        for images, targets in jaxload.epoch_iter(
            key, train, BATCH, epoch=epoch, last_batch="drop", host_transform=crop_and_flip, batch_transform=mixup
        ):
            weights, state = train_step(weights, state, images, targets)

    right = total = 0
    for (images, labels), mask in jaxload.epoch_iter(None, val, BATCH, shuffle=False, last_batch="pad"):
        right += int(((predict(weights, images).argmax(-1) == labels) & mask).sum())
        total += int(mask.sum())
    print(f"Accuracy: {right}/{total}")


def make_data(root):
    for name, photo in zip(["temple", "flower"], load_sample_images().images):
        for index in range(100):
            (folder := Path(root, "val" if index % 4 == 0 else "train", name)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(photo[:375, index : index + 500]).save(folder / f"{index}.jpg", quality=90)
    return root


with tempfile.TemporaryDirectory() as scratch:
    main(sys.argv[1] if len(sys.argv) > 1 else make_data(scratch))
