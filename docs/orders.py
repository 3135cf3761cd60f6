"""Draw orders.png: where each shuffle puts each row."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxload

N, key = 600, jax.random.key(0)
shuffles = {
    "False": False,
    'True or "indexed"': True,
    "LocalShuffle(3), batch 120": jaxload.LocalShuffle(3),
    "BlockShuffle(50, 2)": jaxload.BlockShuffle(50, 2),
    "Weighted, favouring late rows": jaxload.Weighted(np.arange(N) ** 3),
}
orders = {name: jaxload.epoch_indices(key, N, 120, epoch=0, shuffle=how)[0].ravel() for name, how in shuffles.items()}
orders["a stream's buffer of 50"] = list(jaxload.buffer_shuffle(key, range(N), 50, epoch=0))

figure, axes = plt.subplots(2, 3, figsize=(9, 5.4), sharex=True, sharey=True, layout="constrained")
for axis, (name, rows) in zip(axes.flat, orders.items()):
    axis.scatter(range(N), rows, s=3, color="#2563eb")
    axis.set_title(name, fontsize=10)
figure.supxlabel("position in the epoch")
figure.supylabel("row")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=100)
