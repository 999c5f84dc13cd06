"""`dshost FILE.py:NAME`, in the user's own interpreter."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lightning_runs
from harness import Run, dshost, fit
from lightning_modules import Classifier, plain, points

MODULES = Path(__file__).parent / "lightning_modules.py"
PYTHON = ("--model.python", sys.executable)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    arguments = (*PYTHON, "--devices", 2, "--seed", 3, "--max-epochs", 2, "--model.width", 12)
    arguments += ("--model.dropout", "0.2", f"{MODULES}:Classifier")
    fit(folder, *arguments, "--stop-at-step", 3, status=75)
    # The run's own record is enough to go on.
    dshost("--config", folder / "config.json")
    return Run(folder)


def test_two_ranks_stop_and_resume_to_the_weights_of_a_trainer(trained):
    make = lambda: Classifier(width=12, dropout=0.2)  # noqa: E731
    theirs = lightning_runs.on_ranks(2, lightning_runs.fit, "dshost", make, devices=2)[0]
    lightning_runs.assert_same_bits(
        load_file(trained.directory / "model.safetensors"), theirs["weights"]
    )
    assert trained.series("val/loss")[-1] == theirs["metrics"]["val_loss"]
    assert (trained.config["model.width"], trained.config["optim.name"]) == ("12", None)


def test_predict_has_the_runs_arguments_and_the_datas_order(trained):
    dshost(
        "predict", *PYTHON, "--devices", 2, "--run-dir", trained.directory, f"{MODULES}:Classifier"
    )
    model = Classifier(width=12).eval()
    model.load_state_dict(load_file(trained.directory / "model.safetensors"))
    predicted = load_file(trained.directory / "predict" / "predictions.safetensors")["output"]
    torch.testing.assert_close(predicted, model(points(21, 4).tensors[0]).detach())


def test_neither_pack_nor_export_takes_its_optimizers_for_the_models_state(trained, tmp_path):
    refusal = dshost("pack", trained.directory, "-o", tmp_path / "packed", status=2)
    assert "a Python model cannot be packed" in refusal.stderr
    dshost("ckpt", "export", trained.directory / "checkpoints/last", tmp_path / "w.safetensors")
    Classifier(width=12).load_state_dict(load_file(tmp_path / "w.safetensors"))


def test_a_plain_module_takes_the_rate_and_batch_size_of_the_command_line(tmp_path):
    run = fit(
        tmp_path,
        *PYTHON,
        "--optim.lr",
        0.5,
        "--batch-size",
        12,
        "--recompute",
        "--seed",
        0,
        f"{MODULES}:plain",
    )
    torch.manual_seed(0)
    made = plain(lr=0.5)
    for batch in torch.utils.data.DataLoader(points(24), 12):
        made["optimizer"].zero_grad()
        made["loss"](made["model"], batch).backward()
        made["optimizer"].step()
    torch.testing.assert_close(
        load_file(tmp_path / "model.safetensors"), dict(made["model"].state_dict())
    )
    assert run.summary["step"] == 2


def test_an_exception_shows_the_users_traceback_once(tmp_path):
    run = fit(tmp_path, *PYTHON, "--devices", 2, f"{MODULES}:Faulty", status=1)
    assert run.stderr.count("Traceback") == run.stderr.count("ZeroDivisionError") == 1
    assert "in divisor\n    return 1 // (3 - batch_idx) + 1" in run.stderr
    assert "dshost/trainer" not in run.stderr
    assert "ZeroDivisionError" in run.summary["error"]


def test_a_mistaken_argument_is_named(tmp_path):
    run = fit(tmp_path, *PYTHON, "--model.widht", 3, f"{MODULES}:Classifier", status=2)
    assert "unexpected keyword argument 'widht'" in run.stderr
    assert "Traceback" not in run.stderr


def test_another_release_of_torch_is_refused_with_both_versions(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").touch()
    (tmp_path / "torch" / "version.py").write_text("__version__ = '2.4.1+cpu'\n")
    result = dshost(
        *PYTHON, f"{MODULES}:Classifier", status=2, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)}
    )
    release = torch.__version__.split("+")[0]
    assert f"has torch 2.4.1, but this dshost was built for torch {release}" in result.stderr
    assert f"-m pip install torch=={release}" in result.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--model.python", "no-such-python", f"{MODULES}:plain"), "cannot run no-such-python"),
        (("--model.python", "true", f"{MODULES}:plain"), "true does not answer as Python does"),
        (("missing.py:Model",), "missing.py"),
    ],
)
def test_what_is_missing_is_named(arguments, message, tmp_path):
    assert message in dshost(*arguments, status=2, cwd=tmp_path).stderr


def test_a_model_without_data_is_told_how_to_give_some(tmp_path):
    source = "import lightning\nclass Net(lightning.LightningModule): pass\n"
    (tmp_path / "net.py").write_text(source)
    refusal = dshost(*PYTHON, "net.py:Net", status=2, cwd=tmp_path).stderr
    assert "Give it a method train_dataloader()" in refusal
    assert "Traceback" not in refusal


def test_neither_the_host_nor_the_core_links_python():
    from harness import BUILD

    for file in ("bin/dshost", "lib/libdshost-core.so", "lib/dshost/python.so"):
        needed = subprocess.check_output(["readelf", "--dynamic", BUILD / file], text=True)
        assert "libc.so" in needed
        assert "libpython" not in needed


@pytest.mark.slow
def test_ema_is_refused_with_advice_before_the_run_begins(tmp_path):
    refused = fit(tmp_path, *PYTHON, "--plugin=ema", f"{MODULES}:Classifier", status=2)
    assert "EMAWeightAveraging" in refused.stderr
    assert not (tmp_path / "config.json").exists()
