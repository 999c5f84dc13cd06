"""Python models run in conda's and uv's environments, in a notebook, and in a search."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from harness import BUILD, ROOT, environment, fit

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
PYTHON = "{}.{}".format(*sys.version_info)
VARIABLES = {
    "PYTHONPATH": f"{ROOT / 'plugin_api/python'}:{HERE}",
    "PATH": f"{BUILD / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}",
}

# In conda, these need newer libraries than the system has.
MODEL = """
import hashlib, sqlite3, ssl, sys, zlib
from lightning_modules import Classifier

def make():
    print("prefix", sys.prefix, file=sys.stderr)
    print(*{line.split()[-1] for line in open("/proc/self/maps")}, file=sys.stderr)
    return Classifier()
"""


def call(*words, folder=None):
    subprocess.run(list(map(str, words)), cwd=folder, env=environment(**VARIABLES), check=True)


def make_conda(prefix):
    if not shutil.which("micromamba"):
        pytest.skip("micromamba is not installed")
    packages = (f"python={PYTHON}", "libstdcxx", "libcurl")
    call("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages)


def make_uv(prefix):
    call("uv", "venv", "--offline", "--python", sys.executable, prefix)


@pytest.mark.parametrize("make", [make_conda, make_uv])
def test_an_environment_gives_the_same_weights(make, tmp_path):
    prefix = tmp_path / "environment"
    make(prefix)
    # It borrows torch and Lightning, which are too large to install again.
    packages = prefix / "lib" / f"python{PYTHON}" / "site-packages"
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "model.py").write_text(MODEL)

    def train(name, python):
        arguments = ("--model.python", python, "--devices", 2, f"{tmp_path}/model.py:make")
        return fit(tmp_path / name, *arguments, env={"PYTHONPATH": str(HERE)})

    run = train("there", prefix / "bin" / "python")
    assert f"prefix {prefix}" in run.stderr
    assert (f"{prefix}/lib/libcurl.so" in run.stderr) == (make is make_conda)
    assert run.weights_hash == train("here", sys.executable).weights_hash


CELLS = [
    "import lightning as L, torch; from dshost import Trainer; import lightning_modules",
    "class Model(lightning_modules.Classifier): pass",
    "model = Model(); first = model.head.weight.clone()",
    "Trainer(max_epochs=1, accelerator='cpu').fit(model)",
    "assert not torch.equal(first, model.head.weight)",
    "trainer = Trainer(max_epochs=9, accelerator='cpu', devices=2); trainer.fit(model)",
    "assert trainer.test(model)[0]['test_loss'] < 0.7",
]


def test_a_notebook_trains_a_class_of_its_own_on_one_rank_and_on_two(tmp_path):
    import nbformat

    cells = [nbformat.v4.new_code_cell(cell) for cell in CELLS]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "train.ipynb")
    call("jupyter-execute", "--inplace", "train.ipynb", folder=tmp_path)
    assert len(list(tmp_path.glob("runs/Model/*/model.safetensors"))) == 2
    assert "test_loss" in str(nbformat.read(tmp_path / "train.ipynb", 4).cells[-1].outputs)


def test_a_search_varies_the_arguments_of_a_python_model(tmp_path):
    (tmp_path / "space.json").write_text('{"model.lr": {"choice": [1e-6, 0.01]}}')
    search = ["--space", "space.json", "--trials", 2, "--sampler", "grid", "--metric", "val/loss"]
    model = ["--max-epochs", 2, f"{HERE}/lightning_modules.py:Classifier"]
    call("dshost-tune", *search, "--dir", "search", "--", *model, folder=tmp_path)
    assert float(json.loads((tmp_path / "search" / "best.json").read_text())["model.lr"]) == 0.01
