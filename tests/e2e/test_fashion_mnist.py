"""The main job on real data: its accuracy, and its agreement with PyTorch on any ranks."""

import gzip
import struct

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import twins
from harness import PLUGINS, Run, dshost, fit

MODEL = PLUGINS / "fashion_mnist.so"
# Rounding decides the gradient of a ReLU whose input is nearly zero, in PyTorch as anywhere.
# With this seed the mlp meets no such input in 20 steps, which `reference` checks.
PLAIN = [
    *("--model.dropout", 0, "--sched.name", "constant", "--global-batch-size", 50),
    *("--limit-val-batches", 0, "--log-every", 1, "--seed", 10),
]
SGD = ["--optim.name", "sgd", "--optim.lr", 0.02]


@pytest.fixture(scope="module")
def train_set():
    return twins.fashion_mnist("train")


def reference(directory, train_set, arch, make_optimizer, steps):
    network = twins.initialised(
        twins.fashion_network(arch), directory, MODEL, "--model.arch", arch, *PLAIN
    )
    images, labels = train_set
    margins = []
    for layer in (network.fc1, network.fc2):
        layer.register_forward_hook(lambda _, __, output: margins.append(output.abs().min().item()))
    losses, _ = twins.train(
        lambda keys: functional.cross_entropy(network(images[keys]), labels[keys]),
        make_optimizer(network.parameters()),
        twins.in_order(len(labels), 50, steps),
    )
    assert arch == "cnn" or min(margins) > 1e-6
    return network, losses


def run_main_job(directory, *arguments):
    dshost("--plugin", "ddp", "--plugin", "ckpt", *arguments, MODEL, cwd=directory, timeout=3000)
    (run_directory,) = directory.glob("runs/fashion_mnist/*")
    return Run(run_directory)


def test_one_epoch_of_the_main_job_learns_and_pytorch_scores_its_weights_alike(tmp_path):
    run = run_main_job(tmp_path, "--max-epochs", 1)
    assert run.config["devices"] == 2
    assert (run.summary["status"], run.summary["samples"]) == ("finished", 60_000)
    assert run.checkpoints == [469]
    assert run.summary["metrics"]["val/accuracy"] > 0.84

    network = twins.fashion_network("mlp")
    network.load_state_dict(twins.weights(run))
    images, labels = twins.fashion_mnist("t10k")
    logits = network(images)
    accuracy = (logits.argmax(1) == labels).double().mean().item()
    loss = functional.cross_entropy(logits, labels).item()
    assert run.summary["metrics"]["val/accuracy"] == pytest.approx(accuracy, abs=2e-4)
    assert run.summary["metrics"]["val/loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "target"), [("mlp", 0.87), ("cnn", 0.916)])
def test_the_defaults_reach_the_data_sets_own_figures(tmp_path, arch, target):
    run = run_main_job(tmp_path, "--model.arch", arch)
    assert run.summary["metrics"]["val/accuracy"] >= target


@pytest.mark.parametrize(
    ("arch", "ranks", "matmul"),
    [("mlp", 1, "libtorch"), ("mlp", 2, "onednn"), ("mlp", 3, "auto"), ("cnn", 2, "onednn")],
)
def test_twenty_sgd_steps_give_pytorchs_weights(tmp_path, train_set, arch, ranks, matmul):
    network, _ = reference(tmp_path, train_set, arch, lambda p: torch.optim.SGD(p, 0.02), 20)
    run = fit(
        tmp_path / "run",
        *(MODEL, *PLAIN, *SGD, "--model.arch", arch, "--devices", ranks, "--cpu.matmul", matmul),
        *("--max-steps", 20, "--data.shuffle=false", "--ddp.bucket-mb", 0.01, "--plugin", "ddp"),
    )
    twins.assert_same_weights(twins.weights(run), network.state_dict())


def test_adamw_gives_pytorchs_losses_and_first_gradient_on_any_ranks(tmp_path, train_set):
    def make(parameters):
        return torch.optim.AdamW(parameters, 0.002)

    _, losses = reference(tmp_path / "a", train_set, "mlp", make, 20)
    first, _ = reference(tmp_path / "b", train_set, "mlp", make, 1)
    for ranks in (1, 2, 3):
        arguments = [MODEL, *PLAIN, "--devices", ranks, "--max-steps", 20, "--data.shuffle=false"]
        run = fit(tmp_path / str(ranks), *arguments, "--stop-at-step", 1, status=75)
        # After one step, Adam's first moment is a tenth of the gradient.
        moments = load_file(run.directory / "checkpoints/last/optimizer.safetensors")
        for name, parameter in first.named_parameters():
            error = moments[f"{name}/exp_avg"] * 10 - parameter.grad
            assert error.norm() <= 1e-5 * parameter.grad.norm()
        assert fit(run.directory, *arguments).series("train/loss") == pytest.approx(
            losses, abs=1e-4
        )


def test_a_stopped_main_job_ends_with_the_hash_of_an_unbroken_one(tmp_path):
    job = [MODEL, "--plugin", "ddp", "--plugin", "ckpt", "--max-steps", 40, "--model.dropout", 0.2]
    unbroken = fit(tmp_path / "unbroken", *job)
    stopped = fit(tmp_path / "run", *job, "--stop-at-step", 17, status=75)
    assert (stopped.summary["status"], stopped.summary["step"]) == ("stopped", 17)
    assert stopped.weights_hash != unbroken.weights_hash
    assert fit(tmp_path / "run", *job).weights_hash == unbroken.weights_hash


def idx(dimensions, payload):
    return struct.pack(f">{1 + len(dimensions)}I", 0x800 + len(dimensions), *dimensions) + payload


IMAGES = idx([4, 28, 28], bytes(range(196)) * 16)
LABELS = idx([4], bytes([0, 1, 2, 9]))


def data_folder(folder, images=IMAGES, labels=LABELS, suffix=""):
    folder.mkdir()
    for stem in ("train", "t10k"):
        (folder / f"{stem}-images-idx3-ubyte{suffix}").write_bytes(images)
        (folder / f"{stem}-labels-idx1-ubyte{suffix}").write_bytes(labels)
    return folder


def test_gzipped_and_unpacked_files_give_the_same_run(tmp_path):
    plain = data_folder(tmp_path / "plain")
    zipped = data_folder(tmp_path / "zipped", gzip.compress(IMAGES), gzip.compress(LABELS), ".gz")
    runs = [fit(folder / "run", MODEL, "--model.data", folder) for folder in (plain, zipped)]
    assert runs[0].weights_hash == runs[1].weights_hash


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"images": b""}, "train-images-idx3-ubyte: is truncated"),
        ({"images": IMAGES[:-1]}, "train-images-idx3-ubyte: is truncated"),
        ({"images": gzip.compress(IMAGES)[:-4]}, "train-images-idx3-ubyte: is truncated"),
        ({"images": IMAGES + b"x"}, "holds more than its header says"),
        ({"images": LABELS}, "is not an IDX file of bytes in 3 dimensions"),
        ({"images": idx([2**31, 28, 28], b"")}, "has 2147483648 samples"),
        ({"labels": idx([3], bytes(3))}, "has 3 labels for 4 images"),
        ({"labels": idx([4], bytes([0, 0, 0, 10]))}, "has the label 10"),
    ],
)
def test_a_bad_data_file_is_named_with_its_fault(tmp_path, files, fault):
    folder = data_folder(tmp_path / "data", **files)
    assert fault in fit(tmp_path / "run", MODEL, "--model.data", folder, status=1).stderr


def test_missing_data_ends_both_ranks_with_one_message(tmp_path):
    run = fit(tmp_path / "run", MODEL, "--devices", 2, "--model.data", tmp_path, status=1)
    assert run.stderr.count("train-images-idx3-ubyte.gz: No such file") == 1
    assert "rank" in run.stderr
    assert run.summary["status"] == "failed"
