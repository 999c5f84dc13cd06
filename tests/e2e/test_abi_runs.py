"""Runs that release 1.0 stopped and stored can be read, and go on as they did then.

Counts and the order of samples must be the same. Real numbers get a tolerance, since another
processor rounded them; one case uses other kernels to show that it is enough.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from harness import ROOT, Run, dshost, fit
from twins import assert_same_weights, weights

STORED = ROOT / "tests" / "abi" / "v1.0" / "runs"
RANKS = {"single": 1, "sharded": 2, "diverged": 2}
TOLERANCE = 1e-4


def copy_of(name, directory):
    return shutil.copytree(STORED / name / "stopped", directory / name, symlinks=True)


def joined_by_hand(checkpoint):
    """The model section, read as docs/reference/checkpoints.md describes it."""
    pieces = {}
    for file in checkpoint.glob("model*.safetensors"):
        for key, tensor in load_file(file).items():
            name, _, offset = key.partition("@")
            pieces.setdefault(name, {})[int(offset or 0)] = tensor.flatten()
    return {name: torch.cat([parts[at] for at in sorted(parts)]) for name, parts in pieces.items()}


def samples(directory):
    return sorted(line for keys in directory.glob("keys-*") for line in keys.open())


@pytest.mark.parametrize("name", RANKS)
def test_it_is_verified_inspected_and_exported(tmp_path, name):
    run = STORED / name / "stopped"
    assert dshost("ckpt", "verify", run).stdout.startswith("ok")

    report = json.loads(dshost("ckpt", "inspect", run, "--json").stdout)
    assert [report[key] for key in ("format", "step", "world_size")] == [1, 6, RANKS[name]]
    assert report["tensors"]["model"]["hidden.weight"] == {"dtype": "F32", "shape": [16, 16]}

    dshost("ckpt", "export", run, tmp_path / "whole.safetensors")
    exported = {key: w.flatten() for key, w in load_file(tmp_path / "whole.safetensors").items()}
    assert_same_weights(exported, joined_by_hand(run / "checkpoints" / "last"), tolerance=0)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("single", []),
        ("sharded", []),
        ("diverged", []),
        ("sharded", ["--plugin=single", "--devices=1", "--cpu.kernels=libtorch"]),
    ],
)
def test_it_resumes_by_its_own_config_and_ends_as_it_did(tmp_path, name, changes):
    directory = copy_of(name, tmp_path)
    run = fit(directory, "--config", directory / "config.json", *changes)
    then = Run(STORED / name / "finished")

    assert "resuming from" in run.stderr
    assert samples(directory) == samples(then.directory) != []
    for key in ("status", "step", "epoch", "samples", "stopped_early"):
        assert run.summary[key] == then.summary[key]
    for row, old in zip(run.history(), then.history(), strict=True):
        assert {key: row[key] for key in old} == pytest.approx(old, rel=TOLERANCE, abs=TOLERANCE)
    assert_same_weights(weights(run), weights(then), TOLERANCE)


@pytest.mark.parametrize(
    ("option", "change"),
    [("--data.epoch-samples=50", "unset -> 50"), ("--skip-spikes=true", "false -> true")],
)
def test_an_option_that_1_0_lacked_cannot_change_its_run_unnoticed(tmp_path, option, change):
    directory = copy_of("sharded", tmp_path)
    changed = ["--config", directory / "config.json", option]
    assert change in fit(directory, *changed, status=2).stderr
