"""Results as Markdown and a chart."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parent.parent / "docs"
PACKAGES = "jax numpy pyarrow grain tensorflow-cpu torch jax-dataloader nvidia-dali-cuda120 datasets spdl cyreal"


def table(rows):
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def machine():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES.split())
    hardware = f"{len(os.sched_getaffinity(0))} cores of {cpu[1] if cpu else platform.machine()}"
    return f"{hardware}; JAX's device: {jax.devices()[0].device_kind}. Python {platform.python_version()}, {versions}."


def publish(section, rows):
    page = DOCS / "benchmarks.md"
    text = page.read_text()
    for name, body in (section, table(rows)), ("machine", machine()):
        before, rest = text.split(f"<!-- {name} -->")
        text = f"{before}<!-- {name} -->\n\n{body}\n\n{rest[rest.index('<!-- end -->') :]}"
    page.write_text(text)
    if section == "arrays":
        chart(rows)


def chart(rows):
    names = ["jaxload, NumPy", "NumPy loop", "jax-dataloader", "PyTorch", "tf.data", "Grain"]
    figure, axes = plt.subplots(2, 2, figsize=(9, 4.2), sharey=True, layout="constrained")
    for axis, row in zip(axes.flat, rows):
        rates = 1e6 / np.array([float(row[name].replace(",", "")) for name in names])
        bars = axis.barh(["jaxload", *names[1:]], rates, color=["#2563eb"] + ["#a8b0bd"] * 5)
        axis.bar_label(bars, [f"{float(f'{rate:.2g}'):,.0f}" for rate in rates], padding=3)
        axis.set(xticks=[], xlim=(0, rates.max() * 1.2), ylim=(5.6, -0.6))
        axis.set_title(row["workload"], fontsize=10, loc="left")
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Shuffled batches a second into a jitted step")
    figure.savefig(DOCS / "benchmarks.png", dpi=110)
