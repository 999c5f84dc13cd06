"""A replayed run must be the eager one, bit for bit. `recording` stands in for a GPU."""

import re

import pytest

from harness import fingerprint, fit
from twins import assert_same_weights, weights

RECORDING = "--accelerator=recording"
FUSED = "--recording.fused"
LATE = "--check-steps=late"
CKPT = ["--plugin=ckpt", "--ckpt.keep=0", "--ckpt.every=9"]
# Each epoch has 25 steps of 8 samples and one of 4. Every fifth step has no weight.
FROZEN = ["frozen", RECORDING, "--model.gap-every=5", "--sched.name=cosine", "--sched.warmup=3"]
FROZEN += ["--clip-norm=1.2", "--log-every=7", "--val-every=11", *CKPT]
GPT = ["gpt", RECORDING, "--model.data=/usr/share/games/fortunes/cookie", "--model.layers=2"]
GPT += ["--model.width=22", "--model.heads=2", "--model.context=13", "--model.val-fraction=0.0005"]
GPT += ["--model.dropout=0.1", "--global-batch-size=8", "--batch-size=2", "--max-steps=20", *CKPT]


def replayed_steps(run):
    log = (run.directory / "logs/rank-0.log").read_text()
    return sum(map(int, re.findall(r"replayed (\d+) of", log)))


def outcome(run):
    return run.weights_hash, run.history()


@pytest.mark.parametrize(
    "job",
    [
        [*FROZEN],
        [*FROZEN, "--batch-size=2", "--optim.name=sgd", "--optim.momentum=0.9"],
        [*FROZEN, "--batch-size=2", "--devices=2", "--ddp.bucket-mb=0.0001"],
        [*FROZEN, "--model.nan-every=4", "--non-finite=skip", "--model.shapes=2"],
        [*FROZEN, "--precision=fp16", "--loss-scale=16384", "--loss-scale-window=2"],
        [*GPT, "--devices=2", "--precision=bf16"],
        [*FROZEN, FUSED, "--precision=bf16", "--devices=2"],
        [*GPT, FUSED, "--precision=fp16", "--loss-scale=1024", "--batch-size=8"],
    ],
    ids=["plain", "accumulation", "ddp", "skips", "fp16", "gpt", "fused", "fused-gpt"],
)
def test_replayed_and_eager_runs_are_the_same_to_the_bit_across_a_stop(tmp_path, job):
    eager = fit(tmp_path / "eager", *job, "--replay=off")
    assert replayed_steps(eager) == 0
    for name, timing in (("now", []), ("late", [LATE])):
        run = fit(tmp_path / name, *job, *timing, "--replay=on")
        assert replayed_steps(run) >= 10
        assert "waits for the device to check its loss" not in run.stderr
        assert fingerprint(run) == fingerprint(eager)

    fit(tmp_path / "resumed", *job, LATE, "--stop-at-step=8", status=75)
    resumed = fit(tmp_path / "resumed", *job, LATE)
    assert replayed_steps(resumed) >= 5
    assert outcome(resumed) == outcome(eager)


def test_those_runs_skip_steps_clip_and_change_the_loss_scale(tmp_path):
    job = [*FROZEN, LATE, "--log-every=1"]
    run = fit(tmp_path / "fp32", *job)
    assert (run.summary["step"], run.summary["skipped_steps"]) == (42, 10)
    assert min(run.series("grad_norm")) < 1.2 < max(run.series("grad_norm"))
    run = fit(
        tmp_path / "fp16", *job, "--precision=fp16", "--loss-scale=16384", "--loss-scale-window=2"
    )
    assert run.summary["skipped_steps"] > 15
    assert len(set(run.series("loss_scale"))) > 2


def test_the_fused_kernels_train_as_libtorchs_do(tmp_path):
    job = [*GPT, "--batch-size=8", "--model.width=24", "--clip-norm=0.5", "--optim.eps=1e-4"]
    fused, plain = fit(tmp_path / "fused", *job, FUSED), fit(tmp_path / "plain", *job)
    assert fused.weights_hash != plain.weights_hash
    assert_same_weights(weights(fused), weights(plain))


def test_16_bit_copies_follow_published_weights_and_a_watcher_changes_no_bit(tmp_path):
    """A plugin that reads the gradients leaves the update without factors and without copies."""
    job = [*FROZEN, FUSED, "--precision=bf16", "--plugin=ema", "--ema.decay=0.5"]
    watched = fit(tmp_path / "watched", *job, "--plugin=probe", "--probe.record")
    assert replayed_steps(watched) == 0
    assert outcome(fit(tmp_path / "run", *job, "--replay=on")) == outcome(watched)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_stops_a_replayed_run_that_then_resumes_exactly(tmp_path, ranks):
    job = [*FROZEN, LATE, "--devices", ranks]
    signal = ["--plugin=probe", "--probe.action=term", "--probe.step=13"]
    assert replayed_steps(fit(tmp_path / "run", *job, *signal, status=75)) > 0
    assert outcome(fit(tmp_path / "run", *job)) == outcome(
        fit(tmp_path / "off", *job, "--replay=off")
    )


FAULTS = {
    "anneal": r"a step calls aten::mul\(Float\[\d, 16\], 1.000002\) where an earlier one called",
    "keys": r"a step calls aten::mul",
    "later": r"the loss is [\d.]+ in a replayed step, but [\d.]+ when it runs eagerly",
    "read": r"could not be captured: aten::_local_scalar_dense reads a tensor on the host",
    "read-in-backward": r"could not be captured",
    "request": r"could not be captured: it asks the training loop to save",
    "metric": r"a step calls metrics\(.*train/done 2/1\)",
    "carry": r"a step reads a tensor that an earlier one made",
}


@pytest.mark.parametrize(
    ("fault", "ranks"), [*((fault, 1) for fault in FAULTS), ("read-in-backward", 2), ("later", 2)]
)
def test_a_model_that_cannot_be_replayed_is_caught_and_trains_as_it_should(tmp_path, fault, ranks):
    job = ["frozen", RECORDING, "--model.fault", fault, "--devices", ranks]
    job += ["--ddp.bucket-mb=0.0001"] if ranks > 1 else []
    run = fit(tmp_path / "auto", *job)
    assert re.search("steps run eagerly from here on, since .*" + FAULTS[fault], run.stderr)
    assert replayed_steps(run) == 0
    assert outcome(run) == outcome(fit(tmp_path / "off", *job, "--replay=off"))
    refused = fit(tmp_path / "on", *job, "--replay=on", status=1)
    assert re.search("--replay on is not possible: .*" + FAULTS[fault], refused.stderr)


def test_a_frozen_number_is_caught_where_results_differ_from_run_to_run(tmp_path):
    job = ["frozen", RECORDING, "--recording.inexact"]
    assert "steps run eagerly" in fit(tmp_path / "anneal", *job, "--model.fault=anneal").stderr
    assert replayed_steps(fit(tmp_path / "sound", *job)) > 0


def test_a_change_of_ways_after_the_first_checks_fails_the_run(tmp_path):
    run = fit(tmp_path, "frozen", RECORDING, "--model.fault=event", status=1)
    assert re.search(r"the steps after step 20 were replayed, and may be wrong.* 0\.5", run.stderr)
    assert not (tmp_path / "model.safetensors").exists()


def test_a_change_of_ways_shortly_before_the_end_of_a_run_with_skips_fails_it(tmp_path):
    job = ["frozen", RECORDING, "--model.fault=window", "--model.gap-every=5", "--max-epochs=1"]
    assert "may be wrong" in fit(tmp_path, *job, "--model.samples=300", status=1).stderr


def test_a_model_that_remembers_the_captures_false_progress_does_not_train_on(tmp_path):
    run = fit(tmp_path, "frozen", RECORDING, "--model.fault=latch", status=1)
    assert "capturing a step has changed the model" in run.stderr


def test_at_most_eight_shapes_get_a_graph(tmp_path):
    job = ["frozen", RECORDING, "--model.shapes=10", "--model.samples=724", "--max-epochs=1"]
    run = fit(tmp_path / "run", *job)
    # Of its nine turns, a shape spends three warming up and two being checked.
    assert replayed_steps(run) == 8 * 4
    assert outcome(run) == outcome(fit(tmp_path / "off", *job, "--replay=off"))


def test_an_epochs_short_last_batch_and_the_step_after_it_run_eagerly(tmp_path):
    run = fit(tmp_path, "frozen", RECORDING, "--model.samples=20", "--max-epochs=8")
    # The second steps of epochs 3 to 7 are left, since the last one is audited.
    assert replayed_steps(run) == 5


def test_ranks_whose_shapes_vary_go_on_eagerly(tmp_path):
    job = ["frozen", RECORDING, "--model.shapes=2", "--devices=2"]
    run = fit(tmp_path / "run", *job)
    assert "must have batches of equal shapes" in run.stderr
    assert outcome(run) == outcome(fit(tmp_path / "off", *job, "--replay=off"))


def test_a_rank_that_hangs_in_a_replayed_run_is_found(tmp_path):
    job = [*FROZEN, "--devices=2", "--timeout=3", "--plugin=host_fault", "--host_fault.how=freeze"]
    run = fit(tmp_path, *job, "--host_fault.rank=1", "--host_fault.step=12", status=1)
    assert "rank 1" in run.stderr
    assert run.checkpoints == [9, 11]


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (["toy"], "the model 'toy'"),
        ([*GPT, "--recompute"], "--recompute"),
        (["frozen", "--model.fault=listen"], "a model that listens to steps"),
        (["frozen", "--plugin=profile"], "the callback 'profile'"),
        (["frozen", "--plugin=zero1"], "the strategy 'sharded'"),
        (["frozen", "--optim.name=sgd", "--optim.dampening=0.5"], "this optimizer"),
    ],
)
def test_what_rules_replay_out_is_named(tmp_path, job, reason):
    job = [*job, RECORDING, "--max-steps=6"]
    said = f"not possible with {reason}"
    assert said in fit(tmp_path / "auto", *job).stderr
    assert said in fit(tmp_path / "on", *job, "--replay=on", status=2).stderr


def test_the_cpu_accelerator_replays_nothing(tmp_path):
    assert "replay" not in fit(tmp_path / "auto", "frozen", "--max-steps=6").stderr
    refused = fit(tmp_path / "on", "frozen", "--replay=on", status=2)
    assert "the accelerator 'cpu' cannot capture steps" in refused.stderr


def test_the_summary_remembers_that_a_part_of_the_run_was_not_exact(tmp_path):
    job = ["frozen", RECORDING, "--max-steps=6"]
    fit(tmp_path / "run", *job, "--recording.inexact", "--stop-at-step=3", status=75)
    summary = fit(tmp_path / "run", *job).summary
    assert (summary["exact"], summary["inexact_because_of"]) == (False, ["--recording.inexact"])
    assert fit(tmp_path / "exact", *job).summary["exact"]
