"""Inputs of many kinds, each beside the simplest good alternative. The worst come first."""

from bench import harness
from bench.harness import figure, timed
from bench.sweep.arrays import options, shapes
from bench.sweep.features import features, formats
from bench.sweep.functions import functions
from bench.sweep.sources import files, in_memory, text


def run(only=""):
    results = []
    for cases in shapes, options, in_memory, files, text, features, formats, functions:
        for name, (ours, other) in cases():
            if only in name or only == cases.__name__:
                runs = {"ours": ours, "other": other}
                trivial = timed(runs, seconds=0.6).values()
                with harness.real_steps() as taken:
                    ours(0)
                    real = harness.medians(runs, seconds=0, least=1 if taken[0] > 2000 else 3) if taken[0] else None
                results.append((name, *trivial, real and real["other"] / real["ours"]))
    for name, ours, other, real in sorted(results, key=lambda result: result[2] / result[1]):
        yield {
            "case": name,
            "jaxload, ms": figure(ours * 1e3),
            "by hand, ms": figure(other * 1e3),
            "×": f"{other / ours:.2f}",
            "× with a step of 1 ms": f"{real:.2f}" if real else "",
        }
