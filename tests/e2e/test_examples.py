"""The plugins in plugin_api/examples do what they tell their readers."""

import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

from harness import ROOT, TEST_PLUGINS, fit
from twins import assert_same_weights, in_order, initialised, train, weights

PLAIN = ["--data.shuffle=false", "--log-every=1", "--global-batch-size=8", "--max-steps=20"]
SPLITS = ["--batch-size 8", "--batch-size 3", "--devices 2 --batch-size 3"]
SAMPLES = 41  # each epoch ends with one sample, which leaves a second rank none


def data(directory, **splits):
    for name, tensors in splits.items():
        save_file(tensors, directory / f"{name}.safetensors")
    return ["--tensors.dir", directory]


def rows(count, columns, seed=0):
    return torch.randn(count, columns, generator=torch.Generator().manual_seed(seed))


def test_the_regression_learns_and_predicts_without_targets(tmp_path):
    x, unseen = rows(512, 3), rows(50, 3, seed=1)
    files = data(
        tmp_path,
        train={"x": x, "y": x.sum(1)},
        val={"x": unseen, "y": unseen.sum(1)},
        predict={"x": unseen},
    )
    run = fit(tmp_path / "run", "regression", "--model.inputs=3", *files)
    fit(run.directory, "predict", "regression", "--model.inputs=3", *files)
    guess = load_file(run.directory / "predict" / "predictions.safetensors")["y"]
    error = (guess - unseen.sum(1)).abs().mean().item()
    assert error < 0.05
    assert run.summary["metrics"]["val/absolute_error"] == pytest.approx(error, abs=1e-6)


def assert_logs_the_norm(directory, *arguments):
    run = fit(directory, "toy", "--model.norm=local", "--max-steps=3", *arguments)
    parameters = [w for name, w in weights(run).items() if name.endswith(("weight", "bias"))]
    norm = torch.cat([p.flatten() for p in parameters]).double().norm().item()
    assert run.series("weight_norm") == pytest.approx([norm])


def test_the_c_callback_reads_the_weights_on_two_ranks(tmp_path):
    assert_logs_the_norm(tmp_path, "--plugin=weight_norm", "--devices=2")


def test_the_c_callback_builds_in_one_line_without_libtorch_and_survives_strip(tmp_path):
    plugin = tmp_path / "by_hand.so"
    line = ["cc", "-shared", "-fPIC", "-I", "../include", "weight_norm.c", "-lm", "-o", plugin]
    subprocess.run(line, cwd=ROOT / "plugin_api" / "examples", check=True)
    subprocess.run(["strip", plugin], check=True)
    assert_logs_the_norm(tmp_path / "run", "--plugin", plugin)


def mix(seed, number):
    """dsh_mix"""
    bits = (seed + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
        self.generator = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))

    def fake(self, step, keys):
        generators = [torch.Generator().manual_seed(mix(mix(0, step), k)) for k in keys.tolist()]
        return self.generator(torch.stack([torch.randn(4, generator=g) for g in generators]))

    def judged(self, x, real):
        verdict = self.critic(x)
        return functional.binary_cross_entropy_with_logits(verdict, torch.full_like(verdict, real))


@pytest.mark.parametrize("split", SPLITS)
def test_the_gan_matches_one_stepped_by_hand(tmp_path, split):
    x = rows(SAMPLES, 2) + 2
    model = ["gan", *data(tmp_path, train={"x": x})]
    gan = initialised(Gan(), tmp_path, *model)
    critic = torch.optim.Adam(gan.critic.parameters(), lr=0.004, betas=(0.5, 0.999))
    generator = torch.optim.Adam(gan.generator.parameters(), lr=0.001, betas=(0.5, 0.999))
    losses = {critic: [], generator: []}

    def update(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses[optimizer].append(loss.item())

    for step, keys in enumerate(in_order(SAMPLES, 8, 20)):
        fake = gan.fake(step, keys)
        update(critic, gan.judged(x[keys], real=1) + gan.judged(fake.detach(), real=0))
        update(generator, gan.judged(fake, real=1))

    run = fit(tmp_path / "run", *model, *PLAIN, *split.split(), "--optim.critic.lr=0.004")
    assert run.series("train/critic_loss") == pytest.approx(losses[critic], abs=1e-5)
    assert run.series("train/generator_loss") == pytest.approx(losses[generator], abs=1e-5)
    assert_same_weights(weights(run), gan.state_dict())


@pytest.mark.parametrize(("still", "moving"), [("critic", "generator"), ("generator", "critic")])
def test_an_optimizers_own_rate_reaches_only_its_weights(tmp_path, still, moving):
    model = ["gan", *data(tmp_path, train={"x": rows(SAMPLES, 2)})]
    before = initialised(Gan(), tmp_path, *model).state_dict()
    run = fit(tmp_path / "run", *model, *PLAIN, "--optim.lr=0.02", f"--optim.{still}.lr=0")
    changed = {name for name, weight in weights(run).items() if not weight.equal(before[name])}
    assert changed == {name for name in before if name.startswith(moving)}
    assert set(run.series(f"lr/{moving}")) == {0.02}


class LayerDrop(nn.Module):
    def __init__(self):
        super().__init__()
        self.input = nn.Linear(5, 32)
        self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))
        self.output = nn.Linear(32, 3)

    def forward(self, x, stride):
        h = self.input(x)
        for block in self.blocks[::stride]:
            h = h + block(h.tanh())
        return self.output(h)


@pytest.mark.parametrize("split", SPLITS)
def test_several_backward_calls_match_one_on_the_summed_loss(tmp_path, split):
    x = rows(SAMPLES, 5)
    y = x[:, :3].argmax(1)
    model = ["layer_drop", "--model.inputs=5", "--model.classes=3", "--model.ramp=10"]
    model += data(tmp_path, train={"x": x, "y": y}, val={"x": x, "y": y})
    network = initialised(LayerDrop(), tmp_path, *model)

    def loss(numbered):
        step, keys = numbered
        logits = network(x[keys], 1)
        teacher = logits.detach().softmax(1)
        students = [network(x[keys], stride).log_softmax(1) for stride in (2, 4)]
        gap = sum(functional.kl_div(s, teacher, reduction="batchmean") for s in students)
        return functional.cross_entropy(logits, y[keys]) + min(1, step / 10) * gap

    optimizer = torch.optim.SGD(network.parameters(), lr=0.02)
    losses, _ = train(loss, optimizer, enumerate(in_order(SAMPLES, 8, 20)))
    sgd = ["--optim.name=sgd", "--optim.lr=0.02"]
    run = fit(tmp_path / "run", *model, *PLAIN, *split.split(), *sgd)
    assert run.series("train/loss") == pytest.approx(losses, abs=1e-5)
    assert_same_weights(weights(run), network.state_dict())
    half = network(x, 2).argmax(1).eq(y).double().mean().item()
    assert run.summary["metrics"]["val/half_accuracy"] == pytest.approx(half)


def binary(count):
    """Coarse inputs, so that scores tie."""
    x = rows(count, 1).round()
    return {"x": x, "y": torch.arange(count) % 2 | (x[:, 0] > 0)}


def auc_of(run, samples):
    scores = samples["x"].numpy() @ weights(run)["linear.weight"].numpy()[0]
    labels = samples["y"].numpy()
    gaps = np.subtract.outer(scores[labels == 1], scores[labels == 0])
    return np.mean((np.sign(gaps) + 1) / 2)


@pytest.mark.parametrize(("ranks", "count"), [(1, 37), (2, 37), (3, 37), (3, 2)])
def test_auc_over_ranks_equals_numpys(tmp_path, ranks, count):
    val = binary(count) if count > 2 else {"x": rows(2, 1), "y": torch.tensor([0, 1])}
    model = ["auc", "--model.inputs=1", *data(tmp_path, train=binary(64), val=val)]
    run = fit(tmp_path / "run", *model, "--devices", ranks, "--batch-size=3", "--max-epochs=2")
    assert len(run.series("val/auc")) == 2
    assert run.series("val/auc")[-1] == pytest.approx(auc_of(run, val), abs=1e-12)


def test_an_interrupted_evaluation_reports_auc_once_after_resuming(tmp_path):
    val = binary(60)
    model = ["auc", "--model.inputs=1", *data(tmp_path, train=binary(64), val=val)]
    model += ["--devices=2", "--batch-size=1", "--max-steps=5", "--plugin=probe"]
    stop = ["--probe.action=term", "--probe.event=eval-batch", "--probe.step=5", "--probe.rank=1"]
    assert fit(tmp_path / "run", *model, *stop, status=75).series("val/auc") == []
    run = fit(tmp_path / "run", *model)
    assert run.series("val/auc") == pytest.approx([auc_of(run, val)], abs=1e-12)


def test_samples_of_one_class_have_no_auc(tmp_path):
    val = {"x": rows(5, 1), "y": torch.ones(5)}
    model = ["auc", "--model.inputs=1", *data(tmp_path, train=binary(8), val=val)]
    metrics = fit(tmp_path / "run", *model, "--max-steps=1").summary["metrics"]
    assert "val/loss" in metrics
    assert "val/auc" not in metrics


def test_a_plugin_in_c_needs_no_library_but_the_c_runtime():
    dynamic = subprocess.check_output(["readelf", "-d", TEST_PLUGINS / "weight_norm.so"], text=True)
    needed = {line.split()[-1] for line in dynamic.splitlines() if "NEEDED" in line}
    assert needed <= {"[libc.so.6]", "[libm.so.6]"}
