"""--check-steps late, a GPU's default, must give the very run that checking at once gives."""

import pytest
import torch
from safetensors.torch import save_file

from harness import fingerprint, fit
from twins import Toy, assert_same_weights, in_order, initialised, toy_data, train, weights

LATE = "--check-steps=late"
# Few steps make a row, so most are read during the next one.
TOY = ["toy", "--log-every=7", "--max-steps=30", "--global-batch-size=12", "--model.samples=125"]
CKPT = ["--plugin=ckpt", "--ckpt.keep=0"]
GPT = ["gpt", "--model.data=/usr/share/games/fortunes/cookie", "--model.layers=2"]
GPT += ["--model.width=22", "--model.heads=2", "--model.context=13", "--model.val-fraction=0.0005"]
GPT += ["--global-batch-size=7", "--batch-size=2", "--max-steps=12", "--log-every=5"]


def fit_late(directory, *arguments, **options):
    run = fit(directory, *arguments, LATE, **options)
    assert "steps are checked late" in (run.directory / "logs/rank-0.log").read_text()
    return run


def probe(action, step, *more):
    return ["--plugin=probe", f"--probe.action={action}", f"--probe.step={step}", *more]


@pytest.mark.parametrize(
    "job",
    [
        [*TOY, "--batch-size=12", "--clip-norm=0.5", "--model.norm=local", "--val-every=4"],
        [*TOY, "--model.sum", "--model.extras", "--devices=3", "--batch-size=2"],
        [*GPT, "--plugin=zero3", "--devices=2", "--precision=bf16", "--model.dropout=0.1"],
    ],
    ids=["single", "ddp", "zero3"],
)
def test_weights_history_and_checkpoints_are_the_same_to_the_bit(tmp_path, job):
    job = [*job, *CKPT, "--ckpt.every=9"]
    assert fingerprint(fit_late(tmp_path / "late", *job)) == fingerprint(
        fit(tmp_path / "now", *job)
    )


@pytest.mark.slow
def test_clipped_updates_match_pytorch(tmp_path):
    toy = initialised(Toy(), tmp_path, "toy")
    _, norms = train(
        toy.loss, torch.optim.AdamW(toy.parameters(), 0.01), in_order(125, 12, 28), 0.5
    )
    assert min(norms) < 0.5 < max(norms)
    job = [*TOY, "--data.shuffle=false", "--clip-norm=0.5", "--model.sum", "--max-steps=28"]
    run = fit_late(tmp_path / "run", *job)
    assert run.series("grad_norm") == pytest.approx(norms[6::7], rel=1e-4)
    assert_same_weights(weights(run), toy.state_dict())


@pytest.fixture
def gappy(tmp_path):
    """Twelve batches an epoch, of which these have no weight: 1, 4, 5, 8 and 12."""
    x, y = toy_data(torch.arange(48))
    for batch in (1, 4, 5, 8, 12):
        y[4 * batch - 4 : 4 * batch] = -100
    y[8:10] = -100  # and one rank's share of the third
    save_file({"x": x, "y": y}, tmp_path / "train.safetensors")
    job = ["toy", "--plugin=tensors", "--tensors.dir", tmp_path, "--data.shuffle=false"]
    return [*job, "--global-batch-size=4", "--log-every=5", "--sched.name=linear", *CKPT]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ["--optim.name=sgd", "--optim.momentum=0.9", "--model.sum"],
        ["--model.sum", "--devices=2"],
    ],
)
def test_a_step_without_weight_is_uncounted_with_what_it_seemed_to_make_due(
    tmp_path, gappy, options
):
    job = [*gappy, *options, "--ckpt.every=3"]
    late = fit_late(tmp_path / "late", *job)
    assert (late.summary["step"], late.summary["skipped_steps"]) == (14, 10)
    assert fingerprint(late) == fingerprint(fit(tmp_path / "now", *job))


def test_a_model_that_reads_the_progress_never_sees_a_step_without_weight_counted(tmp_path, gappy):
    job = [*gappy, "--model.trace", "--model.sum", "--ckpt.every=3"]
    late, now = fit(tmp_path / "late", *job, LATE), fit(tmp_path / "now", *job)
    assert (late.directory / "keys-0").read_text() == (now.directory / "keys-0").read_text()
    assert fingerprint(late) == fingerprint(now)


@pytest.mark.parametrize("stop", [3, 4])
def test_a_model_that_anneals_by_the_clock_resumes_exactly_beside_a_gap(tmp_path, stop):
    job = ["frozen", "--model.gap-every=4", "--max-steps=9"]
    fit_late(tmp_path / "run", *job, "--stop-at-step", stop, status=75)
    resumed, unbroken = fit_late(tmp_path / "run", *job), fit(tmp_path / "now", *job)
    assert (resumed.weights_hash, resumed.history()) == (unbroken.weights_hash, unbroken.history())


@pytest.mark.parametrize(
    "options",
    [
        ["--precision=fp16", f"--loss-scale={2**20}", "--loss-scale-window=3", "--devices=2"],
        ["--non-finite=skip", "--model.poison=50", "--model.norm=local"],
    ],
    ids=["fp16", "skip"],
)
def test_steps_that_are_not_finite_are_skipped_without_waiting(tmp_path, options):
    job = [*TOY, *options, *CKPT, "--ckpt.every=4", "--sched.name=cosine", "--max-epochs=9"]
    late = fit_late(tmp_path / "late", *job)
    assert late.summary["skipped_steps"] >= 2
    assert fingerprint(late) == fingerprint(fit(tmp_path / "now", *job))


@pytest.mark.slow
def test_a_stop_waits_for_the_true_step_and_resumes_exactly_under_either_timing(tmp_path, gappy):
    job = [*gappy, "--model.sum", "--model.dropout=0.2", "--devices=2"]
    stopped = fit_late(tmp_path / "run", *job, "--stop-at-step=3", status=75)
    assert (stopped.summary["step"], stopped.summary["samples"]) == (3, 24)
    fit(tmp_path / "run", *job, "--stop-at-step=6", status=75)
    resumed = fit_late(tmp_path / "run", *job)
    unbroken = fit_late(tmp_path / "unbroken", *job)
    assert "bit for bit" not in resumed.stderr
    assert (resumed.weights_hash, resumed.history()) == (unbroken.weights_hash, unbroken.history())


@pytest.mark.parametrize(("ranks", "step"), [(1, 3), (2, 4)])
def test_a_signal_to_one_rank_stops_all_at_one_step(tmp_path, ranks, step):
    job = [*TOY, "--devices", ranks, "--model.dropout=0.2"]
    signal = probe("term", 2, f"--probe.rank={ranks - 1}", "--probe.event=step-end")
    stopped = fit_late(tmp_path / "run", *job, *signal, status=75)
    assert stopped.checkpoints == [stopped.summary["step"]]
    # The signal's flag is shared, so a rank that is ahead or behind may see it a step apart.
    assert abs(stopped.summary["step"] - step) <= ranks - 1
    resumed, unbroken = fit_late(tmp_path / "run", *job), fit(tmp_path / "unbroken", *job)
    assert (resumed.weights_hash, resumed.history()) == (unbroken.weights_hash, unbroken.history())


def test_one_ranks_request_acts_a_step_later_even_across_a_stop(tmp_path):
    job = [*TOY, "--devices=2", "--max-steps=6", *probe("validate", 2, "--probe.rank=1")]
    unbroken = fit_late(tmp_path / "unbroken", *job)
    assert [row["step"] for row in unbroken.rows if "val/loss" in row] == [4, 6]
    fit_late(tmp_path / "run", *job, "--stop-at-step=3", status=75)
    assert fit_late(tmp_path / "run", *job).history() == unbroken.history()


@pytest.mark.parametrize(("ranks", "every"), [(1, 5), (2, 2), (2, 3)])
def test_a_nan_fails_the_run_naming_its_own_step_and_is_never_saved(tmp_path, ranks, every):
    job = [*TOY, "--data.shuffle=false", "--model.poison=50", "--model.norm=local", *CKPT]
    run = fit_late(tmp_path, *job, "--devices", ranks, "--ckpt.every", every, status=1)
    assert "the loss is not finite in step 5" in run.stderr
    assert (run.summary["status"], run.summary["step"]) == ("failed", 4)
    assert run.checkpoints == list(range(every, 5, every))
    assert run.rows == []


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--model.trace"], "the model 'toy'"),
        (["--plugin=probe", "--probe.count"], "the callback 'probe'"),
        (["--optim.name=sgd", "--optim.dampening=0.5"], "this optimizer"),
        (["--plugin=meddler", "--model.extras"], "a plugin that reads the gradients"),
    ],
)
def test_what_needs_each_verdict_at_once_gets_it(tmp_path, options, reason):
    run = fit(tmp_path, *TOY, *options, LATE, "--max-steps=4")
    assert f"to check its loss (--check-steps now), which {reason} needs" in run.stderr
