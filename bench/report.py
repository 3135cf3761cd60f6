"""Results as Markdown and a chart."""

import importlib.metadata
import itertools
import os
import platform
import re
from pathlib import Path

import jax
import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
PACKAGES = (
    "jax numpy pyarrow pandas pillow opencv-python-headless simplejpeg tokenizers grain tensorflow-cpu torch "
    "jax-dataloader nvidia-dali-cuda120 datasets webdataset spdl cyreal"
)
# The chart: for each workload, its section, how its name begins, and its title.
CHARTED = [
    ("images", "Random crop and flip, 500", "JPEG to random crops"),
    ("workers", "Quick rows", "Large rows through 2 workers"),
    ("formats", "Tar", "Tar shards"),
    ("formats", "TFRecord", "TFRecord, parsed"),
    ("formats", "ArrayRecord", "ArrayRecord"),
    ("files", "1,025-token", "Token windows"),
]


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
    # The accelerator's section names its own machine.
    bodies = {section: table(rows)} | ({} if section == "accelerator" else {"machine": machine()})
    for name, body in bodies.items():
        before, rest = text.split(f"<!-- {name} -->")
        text = f"{before}<!-- {name} -->\n\n{body}\n\n{rest[rest.index('<!-- end -->') :]}"
    page.write_text(text)
    chart(text)


def published(text, section, workload):
    """Each peer's rate for a workload on the page, after jaxload's."""
    lines = [line.split("|")[1:4] for line in text.split(f"<!-- {section} -->")[1].split("<!--")[0].split("\n") if line]
    lines = list(itertools.dropwhile(lambda cells: not cells[0].strip().startswith(workload), lines))
    lines = lines[:1] + list(itertools.takewhile(lambda cells: not cells[0].strip(), lines[1:]))
    rates = {name.partition(":")[0].strip(): float(rate.replace(",", "")) for _, name, rate in lines}
    return {name: rate for name, rate in rates.items() if not re.search("no workers|No loader", name)}


def chart(text):
    figure, axes = plt.subplots(3, 2, figsize=(10, 6.4), layout="constrained", height_ratios=[9, 3.6, 3.6])
    for axis, (section, workload, title) in zip(
        [axes[0, 0], axes[1, 0], axes[1, 1], axes[2, 0], axes[2, 1], axes[0, 1]], CHARTED
    ):
        if rates := published(text, section, workload):
            bars = axis.barh(list(rates), rates.values(), color=["#2563eb"] + ["#a8b0bd"] * (len(rates) - 1))
            axis.bar_label(bars, [f"{rate:,.0f}" for rate in rates.values()], padding=3)
            axis.set(xticks=[], xlim=(0, max(rates.values()) * 1.25), ylim=(len(rates) - 0.4, -0.6))
            axis.set_title(title, fontsize=11, fontweight="bold", loc="left")
            axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Shuffled rows a second on two cores. Each peer in its usual and its best form.")
    figure.savefig(DOCS / "benchmarks.png", dpi=100)
    plt.close(figure)
