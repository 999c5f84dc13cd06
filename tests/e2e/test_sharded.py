"""The sharded strategy and activation recomputation, against `single`."""

import json
import shutil
import subprocess
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness import command, dshost, environment, fit
from twins import assert_same_weights, weights

# Widths that neither ranks nor cache lines divide, and blocks smaller than a unit.
GPT = ["gpt", "--model.data=/usr/share/games/fortunes/cookie", "--model.layers=3"]
GPT += ["--model.width=22", "--model.heads=2", "--model.context=13", "--model.val-fraction=0.0005"]
GPT += ["--global-batch-size=7", "--batch-size=2", "--max-steps=20", "--log-every=1"]
GPT += ["--sched.warmup=2"]
SGD = ["--optim.name=sgd", "--optim.lr=0.1", "--optim.momentum=0.5"]
STAGES = ["zero1", "zero2", "zero3"]


def sharded(stage, ranks):
    return ["--plugin", stage, "--devices", ranks, "--sharded.bucket-mb=0.01"]


def strategy(name, ranks):
    if name in STAGES:
        return sharded(name, ranks)
    return ["--plugin", name, "--devices", 1 if name == "single" else ranks]


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    folder = tmp_path_factory.mktemp("single")
    return fit(folder / "sgd", *GPT, *SGD), fit(folder / "adamw", *GPT)


def assert_same_run(run, expected):
    assert_same_weights(weights(run), weights(expected))
    assert run.summary["metrics"] == pytest.approx(expected.summary["metrics"], rel=1e-4)


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_matches_single_and_resumes_bit_for_bit(tmp_path, single, stage, ranks):
    assert_same_run(fit(tmp_path / "sgd", *GPT, *SGD, *sharded(stage, ranks)), single[0])

    job = [*GPT, *sharded(stage, ranks)]
    unbroken = fit(tmp_path / "adamw", *job)
    assert unbroken.series("train/loss") == pytest.approx(single[1].series("train/loss"), abs=1e-4)
    fit(tmp_path / "run", *job, "--stop-at-step", 9, status=75)
    resumed = fit(tmp_path / "run", *job)
    assert (resumed.weights_hash, resumed.history()) == (unbroken.weights_hash, unbroken.history())


@pytest.mark.parametrize(
    "options",
    [
        [*sharded("zero3", 4), "--sharded.ranks=2"],
        [*sharded("zero1", 4), "--sharded.ranks=2", "--sharded.offload"],
        [*sharded("zero2", 2), "--sharded.ranks=1"],
        [*sharded("fsdp", 1), "--sharded.within-node"],
    ],
)
def test_copies_of_a_sharded_model_match_single(tmp_path, single, options):
    fit(tmp_path, *GPT, *SGD, *options, "--stop-at-step", 9, status=75)
    assert_same_run(fit(tmp_path, *GPT, *SGD, *options), single[0])


def test_units_large_enough_to_be_gathered_in_place_match_single(tmp_path):
    job = [*GPT, *SGD, "--model.width=96", "--max-steps=3"]
    run = fit(tmp_path / "run", *job, "--plugin=zero3", "--devices=3")
    assert_same_run(run, fit(tmp_path / "single", *job))


def test_bf16_on_the_wire_rounds_gradients_and_no_more(tmp_path, single):
    run = fit(tmp_path, *GPT, *SGD, *sharded("zero2", 2), "--sharded.wire=bf16")
    gap = max((weights(run)[k] - v).abs().max() for k, v in weights(single[0]).items())
    assert 1e-5 < gap < 5e-3


def whole_state(checkpoint):
    """Weights and optimizer state, put together from the pieces as the manual describes."""
    pieces = {}
    for path in [
        *checkpoint.glob("model*.safetensors"),
        *checkpoint.glob("optimizer*.safetensors"),
    ]:
        for key, tensor in load_file(path).items():
            name, _, offset = key.partition("@")
            pieces.setdefault(name, {})[int(offset or 0)] = tensor.flatten()
    return {name: torch.cat([parts[at] for at in sorted(parts)]) for name, parts in pieces.items()}


@pytest.mark.parametrize("writer", ["single", "ddp", *STAGES])
def test_a_checkpoint_of_any_strategy_loads_equal_under_the_others(tmp_path, writer):
    saved = fit(tmp_path / "saved", *GPT, *strategy(writer, 3), "--stop-at-step", 4, status=75)
    expected = whole_state(saved.directory / "checkpoints/last")
    assert sum(name.endswith("/exp_avg_sq") for name in expected) == 3 * 12 + 4
    for reader in {"single", "ddp", *STAGES} - {writer}:
        # Finishing at once adds a validation, and so saves again what was loaded.
        directory = shutil.copytree(saved.directory, tmp_path / reader, symlinks=True)
        run = fit(directory, *GPT, *strategy(reader, 2), "--max-steps=4", "--plugin=ckpt")
        manifest = json.loads((directory / "checkpoints/last/manifest.json").read_text())
        assert manifest["loop"]["conditions"] == run.summary["conditions"]
        assert run.weights_hash == saved.weights_hash
        assert_same_weights(whole_state(directory / "checkpoints/last"), expected, 0)


def test_each_rank_writes_only_its_own_slices_and_export_joins_them(tmp_path):
    run = fit(tmp_path, *GPT, *sharded("zero3", 3), "--max-steps=1", "--plugin=ckpt")
    last = tmp_path / "checkpoints/last"
    sizes = [path.stat().st_size for path in last.glob("optimizer*.safetensors")]
    assert len(sizes) == 3
    assert max(sizes) < 0.4 * sum(sizes)
    dshost("ckpt", "export", last, tmp_path / "whole.safetensors")
    assert_same_weights(load_file(tmp_path / "whole.safetensors"), weights(run), 0)


def test_no_sample_is_repeated_or_skipped_across_strategies(tmp_path):
    job = ["toy", "--model.samples", 101, "--model.trace", "--batch-size", 4]
    fit(tmp_path, *job, *sharded("zero3", 4), "--stop-at-step", 3, status=75)
    fit(tmp_path, *job, *strategy("ddp", 2), "--stop-at-step", 12, status=75)
    fit(tmp_path, *job, *sharded("zero2", 3))
    lines = [line.split() for path in tmp_path.glob("keys-*") for line in path.open()]
    seen = Counter((int(epoch), int(key)) for epoch, _, key in lines)
    assert seen == Counter((epoch, key) for epoch in (0, 1) for key in range(101))


# 38 samples leave two for an epoch's last step, so that the third rank has none.
TOY = ["toy", "--model.extras", "--model.norm=sync", "--model.samples=38", "--model.val-samples=4"]
TOY += ["--global-batch-size=12", "--batch-size=12", "--max-steps=12", "--clip-norm=0.5"]
TOY += ["--optim.name=sgd", "--optim.weight-decay=0.1", "--optim.freeze=hidden.bias"]


@pytest.mark.parametrize("stage", STAGES)
def test_tied_frozen_and_unused_weights_buffers_and_fillers_match_single(tmp_path, stage):
    job = [*TOY, "--plugin", stage, "--devices=3", "--sharded.bucket-mb=1e-4"]
    assert_same_run(fit(tmp_path / "run", *job), fit(tmp_path / "single", *TOY))


def test_a_plugin_may_listen_to_the_gradients_on_one_rank_alone(tmp_path):
    job = ["toy", "--plugin=zero2", "--devices=2", "--clip-norm=0.5", "--max-steps=4"]
    listener = ["--plugin=probe", "--probe.event=before-update", "--probe.rank=0"]
    listener += ["--probe.action=save", "--probe.step=1"]
    run = fit(tmp_path / "heard", *job, *listener)
    assert run.checkpoints == [3, 4]
    assert run.weights_hash == fit(tmp_path / "plain", *job).weights_hash


def test_an_fp16_overflow_skips_the_same_steps_as_under_ddp(tmp_path):
    job = [
        "toy",
        "--precision=fp16",
        "--loss-scale=4194304",
        "--loss-scale-window=5",
        "--devices=2",
    ]
    ddp, run = fit(tmp_path / "ddp", *job), fit(tmp_path / "run", *job, "--plugin=zero3")
    assert run.summary["skipped_steps"] == ddp.summary["skipped_steps"] > 0
    assert_same_run(run, ddp)


def test_prediction_under_stage_3_matches_single(tmp_path, single):
    job = ["predict", *GPT, "--init-from", single[1].directory]
    job += ["--model.samples=5", "--model.new-tokens=20"]
    runs = fit(tmp_path / "single", *job), fit(tmp_path / "run", *job, *sharded("zero3", 2))
    expected, actual = ((run.directory / "predictions.jsonl").read_bytes() for run in runs)
    assert actual == expected


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    x = torch.randn(30, 2, generator=torch.Generator().manual_seed(0))
    save_file({"x": x, "y": x.argmax(1)}, folder / "train.safetensors")
    common = ["--tensors.dir", folder, "--global-batch-size=7", "--batch-size=2", "--max-steps=10"]
    layer_drop = ["layer_drop", "--model.inputs=2", "--model.classes=2", "--model.ramp=3"]
    return {"gan": ["gan", *common, *SGD], "layer_drop": [*layer_drop, *common, *SGD]}


@pytest.mark.parametrize(
    ("model", "stage"),
    [("gan", "zero1"), ("gan", "sharded"), ("layer_drop", "zero2"), ("layer_drop", "zero3")],
)
def test_several_optimizers_and_backward_calls_match_single(tmp_path, examples, model, stage):
    run = fit(tmp_path / "run", *examples[model], *sharded(stage, 3))
    assert_same_run(run, fit(tmp_path / "single", *examples[model]))


def test_a_model_without_units_gets_stage_2_and_is_refused_more(tmp_path, examples):
    assert "stage 2" in fit(tmp_path / "default", *examples["gan"], "--plugin=sharded").stderr
    for option in ("--plugin=zero3", "--recompute"):
        assert (
            "one unit (a block of layers) at a time"
            in fit(tmp_path / option, *examples["gan"], option, status=2).stderr
        )


def test_ranks_that_do_not_divide_into_copies_are_refused(tmp_path):
    run = fit(tmp_path, "toy", *sharded("zero1", 3), "--sharded.ranks=2", status=2)
    assert "groups of 2 ranks, since that does not divide the job's 3" in run.stderr


@pytest.mark.parametrize(
    "options", [["--precision=bf16"], strategy("ddp", 2), sharded("zero2", 2), sharded("zero3", 3)]
)
def test_recomputation_replays_dropout_to_the_bit(tmp_path, options):
    job = [*GPT, *options, "--model.dropout=0.2", "--max-steps=4"]
    plain, run = fit(tmp_path / "plain", *job), fit(tmp_path / "run", *job, "--recompute")
    assert run.weights_hash == plain.weights_hash


def test_recomputation_keeps_one_units_activations_at_a_time(tmp_path):
    job = [*GPT, "--model.layers=16", "--model.context=512", "--model.width=32", "--max-steps=1"]
    job += [
        "--batch-size=16",
        "--global-batch-size=16",
        "--limit-val-batches=0",
        "--plugin=profile",
    ]

    def peak(name, *options):
        profile = fit(tmp_path / name, *job, *options).directory / "profile/rank-0.json"
        return json.loads(profile.read_text())["peak_resident_bytes"]

    # A block saves at least its perceptron's two activations, each 4 times the width.
    at_least = 14 * 2 * (16 * 512 * 4 * 32) * 4
    assert peak("plain") - peak("run", "--recompute") > at_least


def test_stage_3_casts_weights_again_for_backward_to_the_same_bits(tmp_path):
    for name, job in {"gpt": GPT, "toy": ["toy", "--model.extras"]}.items():
        job = [*job, "--precision=bf16", "--max-steps=3"]
        runs = [fit(tmp_path / name / stage, *job, *sharded(stage, 2)) for stage in STAGES[1:]]
        assert runs[0].weights_hash == runs[1].weights_hash


@pytest.mark.slow
def test_stage_3_keeps_no_16_bit_copy_of_the_model(tmp_path):
    # Two micro-batches, so that the peak is at the end of a forward pass.
    job = [*GPT, "--model.layers=16", "--model.width=384", "--max-steps=1", "--optim.name=sgd"]
    job += ["--precision=bf16", "--plugin=zero3", "--global-batch-size=4", "--batch-size=1"]
    job += ["--limit-val-batches=0", "--plugin=profile"]

    def peak(name, *options):
        profile = fit(tmp_path / name, *job, *options).directory / "profile/rank-0.json"
        return json.loads(profile.read_text())["peak_resident_bytes"]

    copy = 16 * 12 * 384 * 384 * 2
    assert peak("plain") - peak("recomputed", "--recompute") < copy / 3


@pytest.mark.slow
def test_a_model_trains_under_a_memory_cap_at_which_ddp_fails(tmp_path):
    job = [
        *GPT,
        "--model.layers=14",
        "--model.width=768",
        "--model.heads=12",
        "--model.context=128",
    ]
    job += ["--devices=4", "--threads=1", "--global-batch-size=4", "--max-steps=2"]

    def capped(name):
        words = command(
            *job, "--limit-val-batches=0", "--plugin", name, "--run-dir", tmp_path / name
        )
        limited = ["prlimit", f"--data={1200 << 20}", *words]
        return subprocess.run(limited, env=environment(), capture_output=True, text=True)

    ddp, stage_3 = capped("ddp"), capped("zero3")
    assert ddp.returncode == 1
    assert "out of memory" in ddp.stderr
    assert "--plugin sharded" in ddp.stderr
    assert stage_3.returncode == 0, stage_3.stderr
