"""`python -m bench` runs every section. `python -m bench files` runs one; `files parquet` prints a part of it."""

import importlib
import os
import subprocess
import sys

SECTIONS = ("arrays", "files", "devices", "text", "scale", "sweep", "accelerator")

if len(sys.argv) == 1:
    for section in SECTIONS:  # a process each, so that one section's threads and memory do not weigh on the next
        subprocess.run([sys.executable, "-m", "bench", section], check=True)
else:
    section, *part = sys.argv[1:]
    if section not in SECTIONS:
        sys.exit(f"Choose a section among {', '.join(SECTIONS)}.")
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", HF_HUB_OFFLINE="1")
    if section in ("devices", "sweep"):
        os.environ["JAX_NUM_CPU_DEVICES"] = "8"
    rows = list(importlib.import_module(f"bench.{section}").run(*part))
    report = importlib.import_module("bench.report")
    print(report.table(rows), end="\n\n")
    if not part:
        report.publish(section, rows)
