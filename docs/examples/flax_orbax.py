"""Train with Flax NNX and Optax, and checkpoint with Orbax. Stop it at any time; run again, it goes on exactly.

`python flax_orbax.py FOLDER [STEP]` keeps checkpoints in FOLDER, and stops early at STEP.
"""

import sys
from pathlib import Path

import jax
import optax
import orbax.checkpoint as ocp
from flax import nnx
from sklearn.datasets import load_digits

import jaxload

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "checkpoints").absolute()
stop = int(sys.argv[2]) if len(sys.argv) > 2 else None
key, data = jax.random.key(0), load_digits(return_X_y=True)
rngs = nnx.Rngs(1)
model = nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 10, rngs=rngs))
optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)


def add_noise(key, example):
    image, label = example
    return image + jax.random.normal(key, image.shape), label


def loss(model, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()


@nnx.jit
def train_step(model, optimizer, images, labels):
    optimizer.update(model, nnx.grad(loss)(model, images, labels))


def snapshot(cursor):
    return {"model": nnx.state(model), "optimizer": nnx.state(optimizer), "cursor": cursor}


with ocp.CheckpointManager(
    folder, options=ocp.CheckpointManagerOptions(save_interval_steps=25, max_to_keep=2)
) as manager:
    cursor, step = jaxload.Cursor(), manager.latest_step() or 0
    if step:
        saved = manager.restore(step, args=ocp.args.StandardRestore(snapshot(cursor)))
        nnx.update(model, saved["model"])
        nnx.update(optimizer, saved["optimizer"])
        cursor = saved["cursor"]
        print(f"Going on from step {step}")
    for epoch in range(5):
        batches = jaxload.epoch_iter(key, data, 64, epoch=epoch, transform=add_noise, resume=cursor)
        for images, labels in batches:
            train_step(model, optimizer, images, labels)
            step += 1
            manager.save(step, args=ocp.args.StandardSave(snapshot(batches.cursor)))
            if step == stop:
                sys.exit()
print(f"Loss after {step} steps: {loss(model, *data):.6f}")
