"""What passes between two builds of dshost on different LibTorch releases, and what cannot."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import harness
from harness import ROOT, dshost, fit


@dataclass
class Build:
    folder: Path
    libtorch: str

    @property
    def toy(self):
        return self.folder / "tests/lib/toy.so"


@pytest.fixture
def use(monkeypatch):
    """Makes the harness run the named build from now on."""
    folders = {"main": Path(os.environ["DSHOST_MAIN_BUILD"]), "second": harness.BUILD}

    def switch(name):
        monkeypatch.setattr("harness.DSHOST", folders[name] / "bin/dshost")
        monkeypatch.setattr("harness.TEST_PLUGINS", folders[name] / "tests/lib")
        return Build(
            folders[name], re.search(r"LibTorch ([\d.]+\d)", dshost("--version").stdout)[1]
        )

    return switch


def test_the_second_libtorch_is_another_release_without_cuda(use):
    second = use("second")
    assert second.libtorch == torch.__version__.partition("+")[0] != use("main").libtorch
    assert torch.version.cuda is None
    assert not (second.folder / "lib/dshost/cuda.so").exists()


def test_one_c_plugin_binary_reads_the_weights_in_both(use, tmp_path):
    plugin, api = tmp_path / "built_once.so", ROOT / "plugin_api"
    source = api / "examples/weight_norm.c"
    line = ["cc", "-shared", "-fPIC", "-I", api / "include", source, "-lm", "-o", plugin]
    subprocess.run(line, check=True)
    for name in ["main", "second"]:
        use(name)
        run = fit(tmp_path / name, "--plugin", plugin, "--devices", 2, "--max-steps", 3, "toy")
        weights = load_file(run.directory / "model.safetensors")
        parameters = [w.flatten() for key, w in weights.items() if key.endswith(("weight", "bias"))]
        assert run.series("weight_norm") == pytest.approx([torch.cat(parameters).norm().item()])


@pytest.mark.parametrize(("builder", "runner"), [("main", "second"), ("second", "main")])
def test_a_libtorch_plugin_of_one_is_refused_by_the_other(use, tmp_path, builder, runner):
    built, running = use(builder), use(runner)
    message = dshost(built.toy, status=2, cwd=tmp_path).stderr
    assert f"built with LibTorch {built.libtorch}" in message
    assert f"uses LibTorch {running.libtorch}" in message
    assert list(tmp_path.iterdir()) == []


def test_a_stopped_run_goes_on_after_an_upgrade_and_warns(use, tmp_path):
    job = ["--max-steps", 8, "--log-every", 1, "toy"]
    old = use("main")
    unbroken = fit(tmp_path / "unbroken", *job)
    fit(tmp_path / "run", "--stop-at-step", 4, *job, status=75)
    use("second")
    resumed = fit(tmp_path / "run", *job)
    assert re.search(f"warning:.*{re.escape(old.libtorch)}", resumed.stderr)
    assert resumed.series("train/loss") == pytest.approx(unbroken.series("train/loss"), abs=1e-4)


def test_ranks_and_checks_leave_no_file_of_openmp_in_shared_memory(use, tmp_path):
    second, shared = use("second"), Path("/dev/shm")
    before = set(shared.glob("__KMP_*"))
    fit(tmp_path / "run", "--devices", 2, "--max-steps", 3, "toy")
    dshost("check", second.folder / "lib/dshost/ddp.so", cwd=tmp_path)
    assert set(shared.glob("__KMP_*")) <= before
