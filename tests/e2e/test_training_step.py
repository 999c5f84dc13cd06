"""One step's arithmetic against PyTorch: optimizers, groups, splits, clipping and precision."""

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

import twins
from harness import fit
from twins import Toy, assert_same_weights, in_order, initialised, train, weights

PLAIN = ["toy", "--data.shuffle=false", "--log-every", 1, "--limit-val-batches", 0]
SGD = ["--optim.name", "sgd", "--optim.lr", 0.1]


def flags(options):
    """PyTorch's keyword arguments as dshost's flags."""
    betas = dict(zip(("beta1", "beta2"), options.get("betas", ()), strict=False))
    named = {name: value for name, value in options.items() if name != "betas"} | betas
    return [f"--optim.{name}={str(value).lower()}" for name, value in named.items()]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("AdamW", {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3}),
        ("Adam", {"weight_decay": 0.1}),
        ("SGD", {"weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
    ],
)
def test_a_hundred_steps_of_each_optimizer_match_pytorch(tmp_path, name, options):
    toy = initialised(Toy(), tmp_path, "toy")
    optimizer = getattr(torch.optim, name)(toy.parameters(), lr=0.01, **options)
    losses, norms = train(toy.loss, optimizer, in_order(320, 8, 100))
    run = fit(
        tmp_path / "run", *PLAIN, "--max-steps", 100, "--optim.name", name.lower(), *flags(options)
    )
    assert run.series("train/loss") == pytest.approx(losses, abs=1e-5)
    assert run.series("grad_norm") == pytest.approx(norms, rel=1e-4)
    assert_same_weights(weights(run), toy.state_dict())


@pytest.mark.parametrize(
    "split", [[], ["--devices", 3, "--ddp.bucket-mb", 1e-4, "--batch-size", 2]]
)
def test_tied_frozen_and_unused_weights_and_groups_match_pytorch(tmp_path, split):
    toy = initialised(Toy(extras=True), tmp_path, "toy", "--model.extras")
    toy.hidden.bias.requires_grad_(False)
    # The model halves the output's rate, and each layer below the top one halves it again.
    groups = [
        {"params": [toy.input.weight, toy.rare, *toy.unused.parameters()], "lr": 0.01 / 4},
        {"params": [toy.input.bias], "lr": 0.01 / 4, "weight_decay": 0},
        {"params": [toy.hidden.weight], "lr": 0.01 / 2},
        {"params": toy.output.parameters(), "lr": 0.01 / 2, "weight_decay": 0},
    ]
    train(toy.loss, torch.optim.AdamW(groups, weight_decay=0.5), in_order(320, 8, 60))
    run = fit(
        tmp_path / "run",
        *(*PLAIN, *split, "--model.extras", "--max-steps", 60, "--global-batch-size", 8),
        *("--optim.weight-decay", 0.5, "--optim.layer-decay", 0.5),
        *("--optim.no-decay", "output.w*, output.b*", "--optim.freeze", "hidden.bias"),
    )
    assert_same_weights(weights(run), toy.state_dict())


@pytest.mark.parametrize("option", ["no-decay", "freeze"])
def test_a_pattern_that_matches_nothing_is_refused(tmp_path, option):
    run = fit(tmp_path, "toy", f"--optim.{option}", "*.bias,*.gain", status=2)
    assert f"--optim.{option} '*.gain' matches no parameter" in run.stderr


@pytest.mark.parametrize(
    "split",
    [
        ["--batch-size", 12],
        ["--batch-size", 3, "--accumulate", 4],
        ["--batch-size", 3, "--accumulate", 2, "--devices", 2],
        ["--batch-size", 5, "--global-batch-size", 12, "--devices", 3, "--data.prefetch", 2],
        ["--batch-size", 6, "--devices", 2, "--model.stream"],
    ],
)
def test_any_split_gives_the_clipped_big_batch_update_with_a_short_last_step(tmp_path, split):
    # 37 samples leave one for each epoch's last step, so that ranks and micro-batches run empty.
    toy = initialised(Toy(), tmp_path, "toy")
    losses, norms = train(
        toy.loss, torch.optim.SGD(toy.parameters(), 0.1), in_order(37, 12, 20), 0.5
    )
    assert min(norms) < 0.5 < max(norms)
    run = fit(
        tmp_path / "run",
        *(*PLAIN, *SGD, *split, "--model.samples", 37, "--max-steps", 20, "--clip-norm", 0.5),
    )
    assert run.summary["samples"] == 5 * 37
    assert run.series("train/loss") == pytest.approx(losses, abs=1e-5)
    assert_same_weights(weights(run), toy.state_dict())


@pytest.mark.parametrize(
    ("ranks", "strategy"), [(1, "single"), (2, "ddp"), (3, "ddp"), (3, "zero3")]
)
def test_a_rank_or_a_whole_step_without_weight_changes_nothing(tmp_path, ranks, strategy):
    keys = torch.arange(24)
    x, y = twins.toy_data(keys)
    y[3:12] = y[19:22] = -100  # the first step's later ranks, and all of the second step
    save_file({"x": x, "y": y}, tmp_path / "train.safetensors")
    toy = initialised(Toy(), tmp_path, "toy")
    batches = [batch for batch in keys.split(6) if (y[batch] >= 0).any()]
    train(
        lambda k: functional.cross_entropy(toy(x[k], k), y[k]),
        torch.optim.SGD(toy.parameters(), 0.1),
        batches,
    )
    run = fit(
        tmp_path / "run",
        *(*PLAIN, *SGD, "--plugin", "tensors", "--tensors.dir", tmp_path, "--max-epochs", 1),
        *("--devices", ranks, "--global-batch-size", 6, "--batch-size", 2, "--plugin", strategy),
    )
    assert (run.summary["step"], run.summary["skipped_steps"]) == (3, 1)
    assert_same_weights(weights(run), toy.state_dict())


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_synchronised_batch_norm_matches_the_big_batch_even_with_a_filler(tmp_path, ranks):
    toy = initialised(Toy(norm=True), tmp_path, "toy", "--model.norm", "sync")
    train(toy.loss, torch.optim.SGD(toy.parameters(), 0.01), in_order(38, 12, 12))
    run = fit(
        tmp_path / "run",
        *(*PLAIN, "--optim.name", "sgd", "--model.norm", "sync", "--model.samples", 38),
        *("--devices", ranks, "--global-batch-size", 12, "--batch-size", 12, "--max-steps", 12),
    )
    assert_same_weights(weights(run), toy.state_dict())


def test_every_rank_validates_with_the_buffers_that_are_saved(tmp_path):
    run = fit(tmp_path, "toy", "--model.norm", "local", "--devices", 3, "--max-steps", 9)
    toy = Toy(norm=True)
    toy.load_state_dict(weights(run))
    expected = toy.eval().loss(torch.arange(43), train=False).item()
    assert run.summary["metrics"]["val/loss"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_mixed_precision_matches_pytorchs_autocast_and_grad_scaler(tmp_path, precision, dtype):
    toy = initialised(Toy(), tmp_path, "toy")
    optimizer = torch.optim.SGD(toy.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.5)
    scaler = torch.amp.GradScaler("cpu", 2.0**22, growth_interval=5, enabled=precision == "fp16")
    losses, scales = [], []
    for keys in in_order(320, 8, 40):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = toy.loss(keys)
        scale = scaler.get_scale()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if scaler.get_scale() >= scale:
            schedule.step()
            losses.append(loss.item())
            scales.append(scale)

    run = fit(
        tmp_path / "run",
        *(*PLAIN, *SGD, "--precision", precision, "--max-epochs", 1),
        *("--loss-scale", 2**22, "--loss-scale-window", 5),
        *("--sched.name", "step", "--sched.step-size", 10, "--sched.gamma", 0.5),
    )
    assert run.series("train/loss") == pytest.approx(losses, abs=1e-5)
    assert_same_weights(weights(run), toy.state_dict())
    if precision == "fp16":
        assert run.series("loss_scale") == scales
        assert run.summary["skipped_steps"] == 40 - len(losses) > 5


def test_an_overflow_at_the_smallest_scale_is_fatal(tmp_path):
    start = initialised(Toy(), tmp_path, "toy").state_dict()
    # The forward pass stays small, and the backward pass multiplies both large matrices.
    start["input.weight"] *= 0
    start["input.bias"] *= 0
    start["hidden.bias"] *= 0
    start["hidden.weight"] *= 1e5
    start["output.weight"] *= 1e5
    save_file(start, tmp_path / "start.safetensors")
    run = fit(
        tmp_path / "run",
        *(*PLAIN, "--precision", "fp16", "--init-from", tmp_path / "start.safetensors"),
        *("--devices", 2),
        status=1,
    )
    assert "gradient is not finite in step 1, even at the smallest loss scale" in run.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_nan_stops_the_run_naming_the_step_and_is_never_saved(tmp_path, ranks):
    run = fit(
        tmp_path,
        *(*PLAIN, "--model.poison", 39, "--devices", ranks, "--global-batch-size", 8),
        *("--plugin", "ckpt", "--ckpt.every", 1),
        status=1,
    )
    assert "the loss is not finite in step 5" in run.stderr
    assert (run.summary["status"], run.summary["step"]) == ("failed", 4)
    assert run.checkpoints[-1] == 4


@pytest.mark.slow
def test_a_skipped_nan_step_leaves_no_trace_in_weights_buffers_or_metrics(tmp_path):
    toy = initialised(Toy(norm=True), tmp_path, "toy", "--model.norm", "sync")
    batches = [keys for keys in in_order(80, 8, 10) if 39 not in keys]
    losses, _ = train(toy.loss, torch.optim.SGD(toy.parameters(), 0.1), batches)
    run = fit(
        tmp_path / "run",
        *(*PLAIN, *SGD, "--model.poison", 39, "--model.norm", "sync", "--non-finite", "skip"),
        *("--devices", 2, "--batch-size", 4, "--max-steps", 9),
    )
    assert "not finite in step 5; skipping" in run.stderr
    assert run.series("train/loss") == pytest.approx(losses, abs=1e-5)
    assert_same_weights(weights(run), toy.state_dict())


@pytest.mark.slow
def test_a_run_that_can_only_skip_gives_up(tmp_path):
    run = fit(
        tmp_path,
        *("toy", "--model.samples", 8, "--model.poison", 0, "--non-finite", "skip"),
        *("--max-steps", 5),
        status=1,
    )
    assert "1000 steps in a row" in run.stderr


@pytest.mark.parametrize(
    "strategy",
    [[], ["--plugin=zero1", "--devices=3"], ["--plugin=zero3", "--devices=2", "--sharded.offload"]],
)
def test_a_callback_reads_the_true_gradient_and_overwrites_weights(tmp_path, strategy):
    toy = initialised(Toy(extras=True), tmp_path, "toy", "--model.extras")
    rest = [p for name, p in toy.named_parameters() if not name.startswith("output")]
    groups = [{"params": rest}, {"params": toy.output.parameters(), "lr": 0.05}]
    optimizer, sums = torch.optim.SGD(groups, 0.1), []
    for step, keys in enumerate(in_order(320, 6, 6), 1):
        train(toy.loss, optimizer, [keys])
        sums.append(toy.hidden.weight.grad.sum().item())
        if step == 3:
            toy.hidden.bias.data.copy_(toy.input.bias)
            toy.input.bias.data.copy_(toy.rare)
    run = fit(
        tmp_path / "run",
        *(*PLAIN, *SGD, *strategy, "--model.extras", "--plugin", "meddler"),
        *("--global-batch-size", 6, "--max-steps", 6),
    )
    assert run.series("gradient_sum") == pytest.approx(sums, abs=1e-5)
    assert_same_weights(weights(run), toy.state_dict())


def test_an_overflow_in_the_first_of_two_passes_skips_both(tmp_path):
    x = torch.randn(64, 2, generator=torch.Generator().manual_seed(0)) + 2
    save_file({"x": x}, tmp_path / "train.safetensors")
    job = [
        "gan",
        "--tensors.dir",
        tmp_path,
        "--precision=fp16",
        "--loss-scale=1e9",
        "--max-steps=1",
    ]
    run = fit(tmp_path / "run", *job)
    assert run.summary["skipped_steps"] > 0
    assert "train/critic_loss" in run.summary["metrics"]


def test_samples_without_weight_still_count_in_synchronised_batch_norm(tmp_path):
    x, y = twins.toy_data(torch.arange(8))
    y[4:] = -100
    save_file({"x": x, "y": y}, tmp_path / "train.safetensors")
    job = [*PLAIN, *SGD, "--plugin=tensors", "--tensors.dir", tmp_path, "--model.norm=sync"]
    run = fit(tmp_path / "two", *job, "--devices=2", "--batch-size=4")
    assert run.series("train/loss")[0] == pytest.approx(
        fit(tmp_path / "one", *job).series("train/loss")[0]
    )
    assert (run.summary["step"], run.summary["skipped_steps"]) == (2, 0)
