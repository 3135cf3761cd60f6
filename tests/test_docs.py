"""Every code block, docstring example and example program runs."""

import ast
import doctest
import importlib
import pathlib
import pkgutil
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import python
from tokenizers import Tokenizer, models

import jaxload

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]
MODULES = [importlib.import_module(info.name) for info in pkgutil.walk_packages(jaxload.__path__, "jaxload.")]
DOCSTRINGS = [test for module in MODULES for test in doctest.DocTestFinder().find(module) if test.examples]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize("docstring", DOCSTRINGS, ids=lambda test: test.name)
def test_docstring(docstring):
    if docstring.name.endswith("from_array_record"):
        pytest.importorskip("array_record")
    docstring.globs = {
        "jax": jax,
        "jnp": jnp,
        "np": np,
        "pathlib": pathlib,
        "jaxload": jaxload,
        "key": jax.random.key(0),
    }
    assert not doctest.DocTestRunner().run(docstring).failed


def test_imports_run_one_way():
    layers = [
        "_order",
        "_plan",
        "_storage",
        "_source",
        "_workers",
        "_image",
        "_formats",
        "_views",
        "_place",
        "_engine",
        "_cache",
        "typing",
        "_api",
        "image",
        "testing",
    ]

    def layer(name):
        return layers.index(part) if (part := name.split(".")[1]) in layers else -1

    for module in MODULES:
        for node in ast.walk(ast.parse(pathlib.Path(module.__file__).read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxload."):
                assert layer(node.module) <= layer(module.__name__), f"{module.__name__} imports {node.module}"


def example(name, *arguments):
    command = [sys.executable, ROOT / f"docs/examples/{name}.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_classifier():
    right, total = map(int, re.search(r"(\d+)/(\d+)", example("classifier")).groups())
    assert total == 359 and right > 0.95 * total


def test_multi_host():
    one, two = (re.search(r"device: (.*)", example("multi_host", count))[1] for count in "12")
    assert one == two and np.allclose(np.array(one.strip("[]").split(), float), [2, -3], atol=0.1)


def test_augmentation():
    assert "Accuracy: 50/50" in example("augmentation")


def test_segmentation():
    assert float(re.search(r"Classes \[0 7\].* (\S+)%", example("segmentation"))[1]) > 99


def test_audio():
    assert "32/32" in example("audio")


def test_preference_pairs():
    losses = re.findall(r"loss (\S+)", example("preference_pairs"))
    assert float(losses[-1]) < float(losses[0]) / 3


def test_offline_reinforcement_learning():
    assert "worth 0.656, and 0.656" in example("offline_rl")


@pytest.mark.xdist_group("s3")
def test_pretraining(s3, monkeypatch):
    if error := python("import tokenizers; tokenizers.Tokenizer.from_pretrained('openai-community/gpt2')").returncode:
        pytest.skip(f"needs GPT-2's tokenizer from the Hugging Face Hub, which gave exit code {error}")
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3["endpoint_url"])
    output = example("pretraining", "s3://bucket/pretraining")
    assert re.search(r"on 2 processes.*\nGoing on from step \d+, on 1", output) and "unbroken one: True" in output
    resumed, unbroken = map(float, re.findall(r"step 20, loss (\S+)", output))
    assert abs(resumed - unbroken) < 0.05 and resumed < np.log(50_257) - 1


def test_fine_tuning():
    Tokenizer(models.Unigram([(chr(code), -1.0) for code in range(1, 128)], unk_id=0)).save("tokenizer.json")
    losses = re.findall(r"loss (\S+)", example("fine_tuning", "tokenizer.json"))
    assert float(losses[-1]) < float(losses[0]) - 0.3


def test_flax_with_orbax():
    if "jax._src" in (error := python("from flax import nnx").stderr):
        pytest.skip(f"Flax does not import on this JAX yet: {error.splitlines()[-1]}")
    example("flax_orbax", "broken", "60")
    assert example("flax_orbax", "broken") == "Going on from step 50\n" + example("flax_orbax", "unbroken")
