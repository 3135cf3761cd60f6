"""`python -m bench` runs every section. `python -m bench files` runs one; `files parquet` prints a part of it."""

import importlib
import os
import subprocess
import sys

SECTIONS = "images workers cores formats files remote caches text arrays devices scale sweep accelerator".split()  # noqa: SIM905


def results(module, part):
    """A section has a `run`, or `PARTS` that yield rows: dicts, or pairs of a measure and its result."""
    if hasattr(module, "run"):
        return list(module.run(*part))
    rows = [row for each in module.PARTS if not part or each.__name__ in part for row in each()]
    return [row if isinstance(row, dict) else dict(zip(["measure", "result"], row)) for row in rows]


def main(section=None, *part):
    if section is None:
        for each in SECTIONS:  # a process each, so that one section's threads and memory do not weigh on the next
            subprocess.run([sys.executable, "-m", "bench", each], check=True)
        return
    if section not in SECTIONS:
        sys.exit(f"Choose a section among {', '.join(SECTIONS)}.")
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_ETAG_TIMEOUT="30")
    if section in ("devices", "sweep"):
        os.environ["JAX_NUM_CPU_DEVICES"] = "8"
    rows = results(importlib.import_module(f"bench.{section}"), part)
    if not rows:
        return
    report = importlib.import_module("bench.report")
    print(report.table(rows), end="\n\n")
    if not part:
        report.publish(section, rows)


if __name__ == "__main__":  # Grain's workers import this module again
    main(*sys.argv[1:])
