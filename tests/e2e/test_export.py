"""A LightningModule, exported once, against Lightning's own Trainer."""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import lightning
import pytest
import torch
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from export_models import normalised, perceptron, points, reader
from exports import export
from harness import command, dshost, environment, fingerprint, fit, wait_until
from services import HERMETIC, reserved_port

TWENTY = ("--max-steps", 20, "--log-every", 1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export(tmp_path_factory, "perceptron")


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    return export(tmp_path_factory, "normalised", "--precision", "bf16", "--precision", "fp16")


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    return export(tmp_path_factory, "reader", "--set", "max-steps=20")


class History(lightning.Callback):
    def __init__(self):
        self.losses, self.accuracies, self.validations = [], [], []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(outputs["loss"].item())
        self.accuracies.append(float(trainer.callback_metrics.get("train_acc", 0)))

    def on_validation_end(self, trainer, module):
        self.validations.append({k: float(v) for k, v in trainer.callback_metrics.items()})


def fit_in_lightning(model, datamodule=None, **options):
    history = History()
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    lightning.Trainer(
        accelerator="cpu",
        max_steps=20,
        num_sanity_val_steps=0,
        callbacks=history,
        **quiet,
        **options,
    ).fit(model, datamodule=datamodule)
    return history


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    return model.fit(tmp_path_factory.mktemp("trained"), *TWENTY)


def weights(run):
    return load_file(run.directory / "model.safetensors")


def parameters(run):
    """Without the buffers that count and average one rank's micro-batches."""
    return {k: v for k, v in weights(run).items() if k not in ("centre", "batches")}


def test_losses_metrics_and_weights_match_lightning_down_to_a_batch_of_one(trained):
    peer = perceptron()
    history = fit_in_lightning(peer)
    assert trained.series("train/loss") == pytest.approx(history.losses, abs=1e-4)
    assert trained.series("train/acc") == pytest.approx(history.accuracies)
    for name in ("loss", "acc"):
        expected = [row[f"val_{name}"] for row in history.validations]
        assert trained.series(f"val/{name}") == pytest.approx(expected, abs=1e-4)
    torch.testing.assert_close(weights(trained), dict(peer.state_dict()), atol=1e-4, rtol=0)
    perceptron().load_state_dict(weights(trained), strict=True)


def test_clipping_matches_lightning(model, tmp_path):
    history = fit_in_lightning(perceptron(), gradient_clip_val=0.3)
    run = model.fit(tmp_path, *TWENTY, "--clip-norm", 0.3)
    assert max(run.series("grad_norm")) > 0.6
    assert run.series("train/loss") == pytest.approx(history.losses, abs=1e-4)


@pytest.mark.parametrize(
    "split",
    [
        ("--batch-size", 3),
        ("--plugin", "ddp", "--batch-size", 2),
        ("--plugin", "zero1", "--check-steps", "late"),
        ("--plugin", "zero2", "--batch-size", 3),
    ],
    ids=["accumulation", "ddp", "zero1", "zero2"],
)
def test_any_split_of_a_step_trains_alike(model, trained, tmp_path, split):
    run = model.fit(tmp_path, *TWENTY, "--global-batch-size", 8, *split)
    assert run.series("train/loss") == pytest.approx(trained.series("train/loss"), abs=1e-4)
    torch.testing.assert_close(parameters(run), parameters(trained), atol=1e-4, rtol=0)


def test_numbers_left_unread_as_on_a_gpu_give_the_same_run(model, trained, tmp_path):
    run = model.fit(tmp_path, *TWENTY, "--check-steps", "late")
    assert run.weights_hash == trained.weights_hash
    assert run.history() == trained.history()


def test_predictions_match_where_one_sample_needs_a_graph_of_its_own(model, trained, tmp_path):
    assert "compiling the predict step again, for a batch of 1" in model.stderr
    start = ("--init-from", trained.directory / "model.safetensors")
    dshost("predict", "--run-dir", tmp_path, "--model.data", model.data, *start, model.path)
    peer = perceptron().eval()
    peer.load_state_dict(weights(trained))
    with torch.no_grad():
        outputs = [peer.predict_step(batch) for batch in peer.predict_dataloader()]
    expected = {name: torch.cat([each[name] for each in outputs]) for name in outputs[0]}
    torch.testing.assert_close(load_file(tmp_path / "predictions.safetensors"), expected)

    dshost("pack", trained.directory, "--resume", "last", "-o", tmp_path / "packed")
    assert len(list(tmp_path.glob("packed/*.pt2"))) == 1
    dshost("predict", tmp_path / "packed", "--run-dir", tmp_path / "again")
    torch.testing.assert_close(load_file(tmp_path / "again/predictions.safetensors"), expected)


def test_resume_is_exact_with_dropout_on_two_ranks(model, trained, tmp_path):
    save_file({"dropout": torch.tensor(1.0)}, tmp_path / "on.safetensors")
    both = (*TWENTY, "--plugin", "ddp", "--plugin", "ckpt", "--global-batch-size", 8)
    both += ("--init-from", tmp_path / "on.safetensors", "--init-partial=true")
    whole = model.fit(tmp_path / "whole", *both)
    assert abs(whole.series("train/loss")[0] - trained.series("train/loss")[0]) > 1e-3
    model.fit(tmp_path / "broken", *both, "--stop-at-step", 7, status=75)
    moved = shutil.copy(model.path, tmp_path / "moved.pt2")
    assert fingerprint(model.fit(tmp_path / "broken", *both, model=moved)) == fingerprint(whole)


def test_tensorboard_and_mlflow_record_the_run_and_change_nothing(model, trained, tmp_path):
    with reserved_port() as port:
        absent = ("--mlflow.uri", f"http://127.0.0.1:{port}")
        plugins = ("--plugin", "tensorboard", "--plugin", "mlflow")
        run = model.fit(tmp_path, *TWENTY, *plugins, *absent, env=HERMETIC)
    assert run.weights_hash == trained.weights_hash
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    journal = b"".join(path.read_bytes() for path in (tmp_path / "mlflow").iterdir())
    for name in ("train/loss", "val/acc"):
        assert [x.value for x in events.Scalars(name)] == pytest.approx(run.series(name))
        assert name.encode() in journal
    assert "dshost-mlflow" in run.stderr


def test_a_resume_with_another_package_is_refused(model, tmp_path):
    model.fit(tmp_path / "run", *TWENTY, "--stop-at-step", 2, status=75)
    other = model.altered(tmp_path / "other.pt2", id="0123456789abcdef")
    config = ("--config", tmp_path / "run" / "config.json")
    stderr = dshost(*config, other, status=2).stderr
    assert f'"exported {model.description["id"]}" -> "exported 0123456789abcdef"' in stderr


def test_training_loads_no_python_and_no_cuda_and_leaves_no_files(model, tmp_path):
    (tmp_path / "tmp").mkdir()
    endless = ("--sched.name", "constant", "--max-steps", 10**9, "--threads", 1)
    arguments = command("--run-dir", tmp_path, "--model.data", model.data, *endless, model.path)
    with subprocess.Popen(arguments, env=environment(TMPDIR=str(tmp_path / "tmp"))) as launcher:
        try:
            rows = tmp_path / "metrics.jsonl"
            wait_until(lambda: rows.exists() and rows.stat().st_size > 0, 300)
            (rank,) = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
            mapped = {
                Path(x.split()[-1]).name
                for x in Path(f"/proc/{rank}/maps").read_text().splitlines()
            }
        finally:
            launcher.kill()
    assert "libtorch_cpu.so" in mapped
    assert [name for name in mapped if "python" in name or "torch_cuda" in name] == []
    assert list((tmp_path / "tmp").iterdir()) == []


def test_matrix_products_go_through_the_dispatcher_where_the_cpu_plugin_waits(model):
    with zipfile.ZipFile(model.path) as archive:
        library, *lists = map(archive.read, model.description["graphs"][0]["entries"])
    listed = b"".join(lists)
    assert b"aten::mm" in listed
    assert b"aten::addmm" in listed
    assert b"aoti_torch_cpu_mm_out" not in library


def test_the_packages_defaults_are_printed_and_yield_to_flags(model):
    config = json.loads(dshost("--print-config", "--optim.eps", 0.5, model.path).stdout)
    expected = {"model": str(model.path), "batch-size": 8, "data.shuffle": False}
    expected |= {"optim.group0.name": "adamw", "optim.group0.weight-decay": 0.1}
    expected |= {
        "optim.group1.beta1": 0.8,
        "optim.group1.eps": 0.5,
        "sched.group1.name": "recorded",
    }
    assert {name: config[name] for name in expected} == expected
    assert "runs/perceptron/" in dshost("--dry-run", model.path).stdout


def test_a_run_longer_than_the_recorded_schedule_ends_at_once(model, tmp_path):
    run = model.fit(tmp_path, "--max-steps", 100, status=2)
    assert "but this run needs 100; export it again" in run.stderr


@pytest.mark.parametrize(
    ("keys", "flags", "message"),
    [
        ({"libtorch": "2.3.0"}, (), "was exported with PyTorch 2.3.0, but this dshost uses"),
        ({"format": 2}, (), "was written by another release of dshost-export"),
        ({}, ("--precision", "bf16"), "compiled for --precision fp32; export it again"),
        ({"device": "cuda"}, ("--accelerator", "cpu"), "was compiled for cuda, not cpu"),
        ({"processor": {"machine": "s390x", "features": []}}, (), "for 's390x' processors"),
        ({"precisions": 3}, (), "is damaged"),
    ],
)
def test_a_package_for_something_else_is_refused_by_the_host(model, tmp_path, keys, flags, message):
    altered = model.altered(tmp_path / "altered.pt2", **keys)
    # A dry run loads no plugin, and so none of the package's code.
    assert message in dshost("--dry-run", *flags, altered, status=2).stderr


def test_a_package_for_a_later_processor_is_refused(model, tmp_path):
    processor = model.description["processor"]
    processor["features"].append("avx1024")
    altered = model.altered(tmp_path / "altered.pt2", processor=processor)
    assert "this processor lacks (avx1024)" in dshost("--dry-run", altered, status=2).stderr


def test_a_file_that_is_not_a_whole_package_is_refused(model, tmp_path):
    path, content = tmp_path / "model.pt2", model.path.read_bytes()
    assert "cannot be read: No such file" in dshost(path, status=2).stderr
    path.write_bytes(content[: len(content) // 2])
    assert "is damaged" in dshost(path, status=2).stderr
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)), path)
    assert "was not written by dshost-export" in dshost(path, status=2).stderr

    values = perceptron().head.weight.detach().numpy().tobytes()
    path.write_bytes(content.replace(values, bytes(len(values))))
    assert "CRC error" in model.fit(tmp_path / "run", model=path, status=2).stderr


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(8, 5), "'0' has the shape [8, 5], but the model was exported for [batch, 6]"),
        (torch.ones(8, 6).double(), "'0' is float64, but the model was exported for float32"),
    ],
)
def test_data_of_another_form_is_refused(model, tmp_path, x, message):
    save_file({"0": x, "1": torch.zeros(8, dtype=torch.long)}, tmp_path / "train.safetensors")
    assert message in fit(tmp_path / "run", "--model.data", tmp_path, model.path, status=2).stderr


def test_a_label_out_of_range_fails_the_run(model, tmp_path):
    save_file({"0": torch.ones(8, 6), "1": torch.full((8,), 7)}, tmp_path / "train.safetensors")
    run = fit(tmp_path / "run", "--model.data", tmp_path, model.path, status=1)
    assert "out of bounds" in run.stderr


def test_a_batch_whose_labels_are_all_ignored_counts_for_nothing(halves, tmp_path):
    x, y = points(16, 1).tensors
    for name, count in (("padded", 16), ("plain", 8)):
        (tmp_path / name).mkdir()
        labels = torch.cat([y[:8], torch.full((8,), -100)])
        save_file({"0": x[:count], "1": labels[:count]}, tmp_path / name / "train.safetensors")
    padded, plain = (
        fit(
            tmp_path / name,
            "--model.data",
            tmp_path / name,
            "--accumulate=2",
            "--data.drop-last=false",
            halves.path,
        )
        for name in ("padded", "plain")
    )
    # Batch norm's statistics count the samples all the same.
    learnt = [name for name in parameters(plain) if name.endswith(("weight", "bias"))]
    torch.testing.assert_close(*([parameters(run)[n] for n in learnt] for run in (padded, plain)))


def test_a_command_without_its_step_is_refused(model, tmp_path):
    stderr = dshost("test", "--run-dir", tmp_path, "--resume", "never", model.path, status=2).stderr
    assert "holds no test step" in stderr


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_training_follows_fp32(halves, tmp_path, precision):
    exact = fit_in_lightning(**normalised()).losses
    run = halves.fit(tmp_path, *TWENTY, "--precision", precision, "--loss-scale", 256)
    assert run.series("train/loss") == pytest.approx(exact, abs=2e-2)
    assert run.series("train/loss") != pytest.approx(exact, abs=1e-5)


def test_the_loss_scale_reaches_into_the_graph_and_an_overflow_leaves_no_trace(halves, tmp_path):
    run = halves.fit(tmp_path, *TWENTY, "--precision", "fp16", "--loss-scale", 2**24)
    assert run.summary["skipped_steps"] > 0
    assert weights(run)["layers.1.num_batches_tracked"] == 20


def test_a_batch_that_pytorch_itself_cannot_train_on_is_refused(halves, tmp_path):
    assert "fails for a batch of 1, in PyTorch too" in halves.stderr
    run = halves.fit(tmp_path, "--data.drop-last=false", status=2)
    assert "a batch has a size of 1, but the model needs at least 2" in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_recurrent_model_trains_as_in_lightning_on_any_ranks(recurrent, tmp_path, ranks):
    peer = reader()
    history = fit_in_lightning(**peer)
    run = recurrent.fit(tmp_path, *TWENTY, "--plugin", "ddp", "--devices", ranks)
    assert run.series("train/loss") == pytest.approx(history.losses, abs=1e-4)
    torch.testing.assert_close(weights(run), dict(peer["model"].state_dict()), atol=1e-4, rtol=0)
