"""`dshost rerun` shows one step of an earlier run, and leaves that run alone."""

import math
import re
from dataclasses import dataclass

import pytest
import torch

from harness import dshost, fit
from twins import Toy, in_order, initialised, train

JOB = ["toy", "--model.samples=103", "--log-every=1", "--max-epochs=none", "--max-steps=16"]
INVARIANT = [*JOB, "--invariant", "--global-batch-size=24", "--batch-size=4", "--model.dropout=0.2"]


@dataclass
class Report:
    loss: float
    norm: float
    batches: list  # of a loss, a norm and the samples
    parameters: dict


def read_report(text):
    head, batches, parameters = text.strip().split("\n\n")
    loss, norm = (float(line.split(": ")[1]) for line in head.splitlines()[1:])
    rows = [line.split() for line in batches.splitlines()[1:]]
    by_name = {name: norm for norm, name in map(str.split, parameters.splitlines()[1:])}
    batches = [(float(row[1]), float(row[2]), list(map(int, row[3:]))) for row in rows]
    return Report(loss, norm, batches, by_name)


def files_of(run):
    files = (p for p in run.directory.rglob("*") if p.is_file())
    return {p: p.read_bytes() for p in files if "rerun" not in p.relative_to(run.directory).parts}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    job = [*INVARIANT, "--plugin=zero3", "--devices=3", "--ckpt.every=6", "--ckpt.keep=0"]
    job += ["--model.trace", "--sched.name=cosine", "--plugin=tensorboard", "--model.extras"]
    return fit(tmp_path_factory.mktemp("finished"), *job)


@pytest.mark.parametrize("step", [3, 9, 16])
def test_one_rank_gives_the_numbers_and_samples_of_a_step_of_three(finished, step):
    before = files_of(finished)
    result = dshost("rerun", finished.directory, step)
    report = read_report(result.stdout)
    assert "warning" not in result.stderr
    assert f"bit for bit, up to step {step}" in result.stderr
    nearest = max((saved for saved in finished.checkpoints if saved < step), default=None)
    assert (f"step-{nearest:08}" if nearest else "from step 0") in result.stderr

    assert report.loss == float(f"{finished.series('train/loss')[step - 1]:.9g}")
    assert report.norm == float(f"{finished.series('grad_norm')[step - 1]:.9g}")
    traces = [path.read_text() for path in finished.directory.glob("keys-*")]
    trained = re.findall(rf"^\d+ {step - 1} (\d+)$", "".join(traces), re.M)
    shown = [key for *_, keys in report.batches for key in keys]
    assert sorted(shown) == sorted(set(map(int, trained)))  # the first steps ran twice
    assert report.parameters["unused.weight"] == "unused"
    assert files_of(finished) == before


def test_the_norms_by_parameter_are_pytorchs_for_a_run_that_is_not_invariant(tmp_path):
    toy = initialised(Toy(), tmp_path, "toy")
    train(toy.loss, torch.optim.AdamW(toy.parameters(), 0.01), in_order(320, 16, 2))
    toy.zero_grad()
    toy.loss(torch.arange(32, 48)).backward()

    run = fit(tmp_path / "run", "toy", "--devices=2", "--data.shuffle=false", "--max-steps=4")
    result = dshost("rerun", run.directory, 3)
    assert "not match the run's bit for bit" in result.stderr
    norms = {name: float(norm) for name, norm in read_report(result.stdout).parameters.items()}
    expected = {name: weight.grad.norm().item() for name, weight in toy.named_parameters()}
    assert norms == pytest.approx(expected, rel=1e-4)


def test_the_step_that_ended_a_run_before_its_first_save_shows_its_bad_batch(tmp_path):
    fit(tmp_path, *JOB, "--devices=2", "--data.shuffle=false", "--model.poison=42", status=1)
    summary = (tmp_path / "summary.json").read_text()
    result = dshost("rerun", tmp_path, 3, status=1)
    assert "the loss is not finite in step 3" in result.stderr
    batches = read_report(result.stdout).batches
    assert [(math.isnan(loss), keys) for loss, _, keys in batches] == [
        (False, list(range(32, 40))),
        (True, list(range(40, 48))),
    ]
    assert (tmp_path / "summary.json").read_text() == summary


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ([17], "no step 17; it ends at step 16"),
        ([0], "steps are counted from 1"),
        (["3x"], "'3x' is not a step"),
        ([], "dshost rerun RUN STEP"),
        ([9, "--devices=2"], "it runs on one rank"),
        ([9, "--optim.lr=0.5"], "optim.lr: 0.01 -> 0.5"),
        ([2, "--model.samples=104"], "model.samples: 103 -> 104"),
    ],
)
def test_a_step_that_is_not_the_runs_is_refused(finished, words, reason):
    assert reason in dshost("rerun", finished.directory, *words, status=2).stderr


def test_a_folder_without_a_run_is_refused(tmp_path):
    assert "there is no run in" in dshost("rerun", tmp_path, 1, status=2).stderr
    assert not any(tmp_path.iterdir())


def test_a_rerun_that_leaves_the_runs_course_says_so(tmp_path):
    job = [*INVARIANT, "--sched.name=cosine", "--ckpt.every=2"]
    fit(tmp_path, *job, "--max-steps=8")
    fit(tmp_path, *job, "--max-steps=30", "--stop-at-step=25", status=75)
    # Its first steps had the shorter schedule, and their checkpoints are gone.
    assert "the rerun does not reproduce the original run" in dshost("rerun", tmp_path, 7).stderr
    assert "it ends at step 25" in dshost("rerun", tmp_path, 26, status=2).stderr


def test_first_weights_that_a_resume_left_out_are_asked_for(tmp_path, finished):
    weights = finished.directory / "model.safetensors"
    job = [*INVARIANT, "--model.extras"]
    fit(tmp_path, *job, "--init-from", weights, "--stop-at-step=3", status=75)
    fit(tmp_path, *job)
    assert f"pass --init-from {weights}" in dshost("rerun", tmp_path, 2, status=2).stderr
    assert (
        "bit for bit, up to step 2" in dshost("rerun", tmp_path, 2, "--init-from", weights).stderr
    )


def test_a_strategy_that_one_rank_cannot_follow_is_named(tmp_path):
    fit(tmp_path, *JOB, "--plugin=local_sgd", "--devices=2")
    assert "lacks the plugin 'local_sgd'" in dshost("rerun", tmp_path, 3).stderr
