"""Inputs of many kinds, each beside the simplest good alternative. The worst come first."""

from bench.harness import figure, timed
from bench.sweep.arrays import options, shapes
from bench.sweep.functions import functions
from bench.sweep.sources import files, in_memory, text


def run(only=""):
    results = []
    for cases in shapes, options, in_memory, files, text, functions:
        for name, (ours, other) in cases():
            if only in name or only == cases.__name__:
                results.append((name, *timed({"ours": ours, "other": other}, seconds=0.6).values()))
    for name, ours, other in sorted(results, key=lambda result: result[2] / result[1]):
        yield {
            "case": name,
            "jaxload, ms": figure(ours * 1e3),
            "by hand, ms": figure(other * 1e3),
            "×": f"{other / ours:.2f}",
        }
