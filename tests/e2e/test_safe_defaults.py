"""What a command does when nothing is said: it keeps the work, and gives no wrong number."""

import json
import shutil
from collections import defaultdict

import pytest

from harness import Run, dshost, fit, wait_until
from processes import held_at, launched


def settings(*arguments):
    return json.loads(dshost(*arguments, "--print-config").stdout)


def test_a_killed_run_loses_only_the_epoch_that_it_was_in(tmp_path):
    with held_at(50, tmp_path / "run", "toy"):
        wait_until(lambda: Run(tmp_path / "run").checkpoints == [40])
    resumed = fit(tmp_path / "run", "toy")
    assert "step-00000040" in resumed.stderr
    assert resumed.weights_hash == fit(tmp_path / "unbroken", "toy").weights_hash
    assert fit(tmp_path / "none", "toy", "--no-plugin=ckpt").checkpoints == []


def test_a_long_epoch_is_saved_by_the_clock_and_only_the_latest_save_stays(tmp_path):
    assert settings("toy")["ckpt.recovery"] == 600
    job = ["toy", "--model.samples=100000000", "--ckpt.recovery=0.05"]
    run, seen = Run(tmp_path), set()
    with launched("--run-dir", tmp_path, *job):
        wait_until(lambda: seen.update(run.checkpoints) or len(seen) >= 5)
    assert len(run.checkpoints) <= 2


def test_saves_by_the_clock_leave_a_finished_run_the_same_checkpoints(tmp_path):
    job = ["toy", "--max-epochs=4"]
    by_clock = fit(tmp_path / "a", *job, "--ckpt.recovery=0.000001")
    assert by_clock.checkpoints == fit(tmp_path / "b", *job).checkpoints


def samples_by_step(directory):
    steps = defaultdict(list)
    for trace in directory.glob("keys-*"):
        for line in trace.read_text().splitlines():
            _, step, key = map(int, line.split())
            steps[step].append(key)
    return {step: sorted(keys) for step, keys in steps.items()}


@pytest.mark.parametrize(("first", "then"), [(2, 1), (1, 3)])
def test_a_step_keeps_its_samples_on_another_number_of_ranks(tmp_path, first, then):
    job = ["toy", "--model.trace", "--max-steps=12"]
    fit(tmp_path / "unbroken", *job, "--devices", first)
    fit(tmp_path / "run", *job, "--devices", first, "--stop-at-step=4", status=75)
    fit(tmp_path / "run", *job, "--devices", then, "--stop-at-step=8", status=75)
    fit(tmp_path / "run", *job, "--devices", then)
    assert samples_by_step(tmp_path / "run") == samples_by_step(tmp_path / "unbroken")


def test_a_limit_may_be_a_share(tmp_path):
    def steps(limit):
        return fit(tmp_path / limit, "toy", "--limit-train-batches", limit).summary["step"]

    assert [steps(limit) for limit in ("1", "0.25", "1.0")] == [2, 20, 80]
    stream = fit(tmp_path / "s", "toy", "--model.stream", "--limit-train-batches=0.5", status=2)
    assert "give a whole number" in stream.stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], [None, "min", "val/loss", "min", "val/loss", "min"]),
        (["--monitor=val/f1"], ["val/f1", "max"] * 3),
        (["--early-stop.monitor=val/f1"], ["val/f1", "max"] * 2 + ["val/loss", "min"]),
        (["--monitor=val/x", "--monitor-mode=max"], ["val/x", "max"] * 3),
        (["--ckpt.monitor=val/x", "--ckpt.mode=max"], ["val/x", "max"] * 2 + ["val/loss", "min"]),
        (
            ["--monitor=val/f1", "--ckpt.monitor=val/loss"],
            ["val/loss", "min"] + ["val/f1", "max"] * 2,
        ),
    ],
)
def test_a_run_watches_one_metric_in_its_own_direction(flags, expected):
    chosen = settings("toy", "--plugin=early-stop", "--sched.name=plateau", *flags)
    scopes = ("ckpt", "early-stop", "sched")
    assert [chosen[f"{scope}.{key}"] for scope in scopes for key in ("monitor", "mode")] == expected


def test_a_metric_of_unknown_direction_is_asked_about():
    assert "--monitor-mode" in dshost("toy", "--dry-run", "--monitor=val/x", status=2).stderr


def test_a_recorded_direction_does_not_pass_to_another_metric(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(settings("toy")))
    chosen = settings("--config", tmp_path / "config.json", "--monitor=val/accuracy")
    assert chosen["ckpt.mode"] == "max"


def test_the_best_checkpoint_has_the_highest_accuracy(tmp_path):
    run = fit(tmp_path, "toy", "--monitor=val/accuracy", "--val-every=5")
    best = json.loads((tmp_path / "checkpoints/best/manifest.json").read_text())
    assert best["metrics"]["val/accuracy"] == max(run.series("val/accuracy"))


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt")
    (folder / "text.txt").write_text(" ".join(map(str, range(2000))))
    shape = ["--model.layers=2", "--model.width=8", "--model.heads=1", "--model.context=16"]
    job = ["gpt", "--model.data", folder / "text.txt"]
    return job, shape, fit(folder / "run", *job, *shape, "--max-steps=10")


def test_an_evaluation_uses_the_settings_that_the_weights_were_trained_with(tmp_path, gpt):
    job, _, run = gpt
    loss = run.summary["metrics"]["val/loss"]
    last, final = run.directory / "checkpoints/last", run.directory / "model.safetensors"
    dshost("ckpt", "export", last, tmp_path / "exported.safetensors")
    copy = shutil.copy(final, tmp_path / "copy.safetensors")
    assert str(tmp_path.parent).encode() not in copy.read_bytes()
    for number, weights in enumerate([last, final, tmp_path / "exported.safetensors", copy]):
        result = fit(tmp_path / str(number), "validate", *job, "--init-from", weights)
        assert result.summary["metrics"]["val/loss"] == pytest.approx(loss, rel=1e-6)
    refused = fit(run.directory, "validate", *job, "--model.heads=4", status=2)
    assert "model.heads: 1 -> 4" in refused.stderr


def test_weights_that_the_model_has_no_place_for_are_not_dropped_unasked(tmp_path, gpt):
    job, shape, run = gpt
    smaller = [*job, *shape, "--model.layers=1", "--max-steps=1", "--init-from", run.directory]
    assert "extra" in fit(tmp_path, *smaller, status=2).stderr
    fit(tmp_path, *smaller, "--init-partial")


def test_training_from_weights_does_not_fall_back_on_a_default_unasked(tmp_path, gpt):
    job, shape, run = gpt
    tuning = [*job, *(s for s in shape if "heads" not in s), "--init-from", run.directory]
    assert "model.heads: 1 -> 4" in fit(tmp_path, *tuning, status=2).stderr
    fit(tmp_path, *tuning, "--model.heads=4", "--max-steps=1")


def test_a_second_prediction_keeps_the_first(tmp_path):
    fit(tmp_path, "toy", "--max-steps=2")
    fit(tmp_path, "predict", "toy")
    first = (tmp_path / "predict/predictions.safetensors").read_bytes()
    fit(tmp_path, "predict", "toy", "--limit-predict-batches=1")
    assert (tmp_path / "predict/predictions.safetensors").read_bytes() != first
    assert (tmp_path / "predict/set-aside/results-1/predictions.safetensors").read_bytes() == first
