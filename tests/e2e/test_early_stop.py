"""`early-stop` finishes a run at the validation where its patience runs out."""

import pytest

from harness import fit

SCORES = "5,4,4.5,3.9,3.9,4.2,nan,3.8,4,4,4,4"  # one for every two steps


def train(directory, options="", steps=24, **keywords):
    fixed = (
        f"toy --max-steps {steps} --val-every 2 --plugin scripted --scripted.scores {SCORES}"
        " --plugin early-stop --early-stop.monitor val/score"
    )
    return fit(directory, *fixed.split(), *options.split(), **keywords)


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ("", 14),
        ("--devices 2", 14),
        ("--early-stop.patience 0", 6),
        ("--early-stop.patience 4", 24),
        ("--early-stop.min-delta 0.5", 10),
        ("--early-stop.mode max", 8),
        ("--early-stop.min-steps 15", 22),
        ("--early-stop.mode max --early-stop.min-steps 11", 12),
    ],
)
def test_it_finishes_when_the_patience_runs_out(tmp_path, options, step):
    run = train(tmp_path, options, steps=25)
    assert (run.summary["status"], run.summary["step"]) == ("finished", step)
    assert run.series("step")[-1] == step


def test_it_says_why_once(tmp_path):
    reason = "at step 14: val/score has not fallen in 3 checks since it was 3.9 at step 8"
    assert train(tmp_path, "--devices 2").stderr.count(reason) == 1


def test_the_last_weights_are_saved(tmp_path):
    assert train(tmp_path, "--plugin ckpt --ckpt.top-k 0").checkpoints == [14]


@pytest.mark.parametrize(
    "stop", ["--stop-at-step 11", "--stop-at-step 12", "--scripted.interrupt-at 14"]
)
def test_a_resumed_run_finishes_where_an_unbroken_one_does(tmp_path, stop):
    unbroken = train(tmp_path / "unbroken")
    train(tmp_path / "broken", stop, status=75)
    run = train(tmp_path / "broken")
    assert (run.weights_hash, run.history()) == (unbroken.weights_hash, unbroken.history())


def test_a_kill_after_the_last_save_does_not_undo_the_decision(tmp_path):
    train(tmp_path, "--plugin ckpt --ckpt.top-k 0 --scripted.kill-at-commit 14", status=1)
    run = train(tmp_path, "--plugin ckpt --ckpt.top-k 0")
    assert (run.summary["status"], run.summary["step"]) == ("finished", 14)


def test_scores_under_another_mode_are_forgotten(tmp_path):
    train(tmp_path, "--stop-at-step 12", status=75)
    assert train(tmp_path, "--early-stop.mode max --early-stop.patience 2").summary["step"] == 22


def test_an_unknown_metric_is_an_error_that_lists_the_known(tmp_path):
    run = fit(tmp_path, "toy", "--plugin", "early-stop", "--early-stop.monitor", "acc", status=2)
    assert "no metric 'acc'" in run.stderr
    assert "val/accuracy, val/loss" in run.stderr


def test_without_validation_it_says_that_it_did_nothing(tmp_path):
    run = fit(tmp_path, "toy", "--plugin", "early-stop", "--limit-val-batches", 0)
    assert "never reported val/loss" in run.stderr
