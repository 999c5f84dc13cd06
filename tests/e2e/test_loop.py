"""The loop around the steps: data order, events, requests, validation and limits."""

from collections import Counter

import pytest
from safetensors.numpy import load_file

from harness import fit

SMALL = ["toy", "--model.samples", 16, "--model.val-samples", 16]
RECORD = ["--plugin", "probe", "--probe.record"]


def events(run, rank=0):
    lines = (run.directory / f"events-{rank}").read_text().splitlines()
    return [(name, int(step), int(flags)) for name, step, flags in map(str.split, lines)]


def trained_keys(run):
    """Every (epoch, step, key) that any rank trained on."""
    lines = [
        line for path in run.directory.glob("keys-*") for line in path.read_text().splitlines()
    ]
    return [tuple(map(int, line.split())) for line in lines]


def validated_steps(run):
    return [row["step"] for row in run.rows if "val/loss" in row]


def act(action, step, event="step-end"):
    return [
        "--plugin",
        "probe",
        "--probe.action",
        action,
        "--probe.step",
        step,
        "--probe.event",
        event,
    ]


def test_events_come_in_the_documented_order_on_every_rank(tmp_path):
    run = fit(
        tmp_path,
        *(*SMALL, *RECORD, "--plugin", "ckpt", "--devices", 2, "--max-epochs", 1),
        *("--batch-size", 2, "--accumulate", 2, "--sanity-batches", 1, "--limit-val-batches", 2),
    )
    step = ["step-start", "after-backward", "after-backward", "before-update", "step-end"]
    expected = ["run-start", "eval-start", "eval-batch", "eval-end", "epoch-start", *step, *step]
    expected += ["metrics", "eval-start", "eval-batch", "eval-batch", "eval-end", "metrics"]
    expected += ["epoch-end", "save", "run-end"]
    assert [name for name, _, _ in events(run)] == expected
    assert events(run, rank=1) == events(run)


def test_a_failure_is_announced_to_listeners_and_recorded(tmp_path):
    run = fit(tmp_path, *SMALL, *RECORD, *act("throw", 3), status=1)
    assert events(run)[-1] == ("failure", 3, 0)
    assert (run.summary["status"], run.summary["step"]) == ("failed", 3)
    assert "thrown on request" in run.summary["error"]


def test_each_epoch_has_every_sample_once_in_a_new_order_on_any_ranks(tmp_path):
    job = ["toy", "--model.samples", 50, "--model.trace", "--global-batch-size", 12]
    one, three = (trained_keys(fit(tmp_path / str(n), *job, "--devices", n)) for n in (1, 3))
    assert sorted(one) == sorted(three)
    first, second = ([key for e, _, key in one if e == epoch] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second


def test_one_rank_of_the_node_prepares_the_data_before_any_opens_it(tmp_path):
    fit(tmp_path, "toy", "--model.trace", "--devices=3", "--max-steps=1")
    assert (tmp_path / "prepared").read_text() == "0\n"


def test_a_run_on_the_cpu_loads_neither_python_nor_libtorchs_cuda_half(tmp_path):
    loaded = fit(tmp_path, "toy", "--devices=2", env={"LD_DEBUG": "files"}).stderr
    assert "libtorch_cpu.so" in loaded
    assert "libtorch_cuda.so" not in loaded
    assert "libpython" not in loaded


def test_shuffled_training_gives_the_same_weights_on_one_two_and_three_ranks(tmp_path):
    job = ["toy", "--optim.name=sgd", "--optim.lr=0.1", "--global-batch-size=50", "--max-steps=20"]
    one, *others = (
        load_file(fit(tmp_path / str(n), *job, "--devices", n).directory / "model.safetensors")
        for n in (1, 2, 3)
    )
    assert max(abs(other[name] - one[name]).max() for other in others for name in one) < 1e-5


def test_no_sample_is_repeated_or_skipped_when_the_ranks_change_between_restarts(tmp_path):
    job = ["toy", "--model.samples", 101, "--model.trace", "--batch-size", 4]
    fit(tmp_path, *job, "--devices", 3, "--stop-at-step", 5, status=75)
    second = fit(tmp_path, *job, "--devices", 1, "--stop-at-step", 12, status=75)
    assert "ranks: 3 -> 1" in second.stderr
    run = fit(tmp_path, *job, "--devices", 2)
    seen = Counter((epoch, key) for epoch, _, key in trained_keys(run))
    assert seen == Counter((epoch, key) for epoch in (0, 1) for key in range(101))


def test_the_seed_decides_the_result_and_nothing_that_only_watches_does(tmp_path):
    job = ["toy", "--model.dropout", 0.3, "--clip-norm", 0.5]
    watching = ["--val-every", 3, "--sanity-batches", 0, "--log-every", 7, "--data.prefetch", 3]
    watching += ["--plugin", "ckpt", "--ckpt.every", 5, "--plugin", "profile", *RECORD]
    plain = fit(tmp_path / "plain", *job, "--batch-size", 6)
    assert (
        fit(tmp_path / "watched", *job, "--batch-size", 6, *watching).weights_hash
        == plain.weights_hash
    )
    assert (
        fit(tmp_path / "other", *job, "--batch-size", 6, "--seed", 1).weights_hash
        != plain.weights_hash
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ([], [2, 4, 6, 7]),
        (["--val-every", 3], [3, 6, 7]),
        (["--val-every-epochs", 2], [4, 7]),
        (["--limit-train-batches", 1, "--val-every-epochs", 5], [5, 7]),
        (["--limit-val-batches", 0], []),
        (["--model.val-samples", 0], []),
        (["--val-every", 100, *act("validate", 5)], [5, 7]),
    ],
)
def test_validation_runs_when_asked_and_at_the_end(tmp_path, options, steps):
    run = fit(tmp_path, "toy", "--model.samples", 16, "--max-steps", 7, *options)
    assert validated_steps(run) == steps


@pytest.mark.slow
def test_a_training_row_is_the_weighted_mean_since_the_last_one(tmp_path):
    job = ["toy", "--model.samples", 19, "--max-steps", 4, "--devices", 2, "--batch-size", 4]
    each = fit(tmp_path / "each", *job, "--log-every", 1)
    some = fit(tmp_path / "some", *job, "--log-every", 3)
    for name in ("train/loss", "train/accuracy"):
        a, b, c, d = each.series(name)
        assert some.series(name) == pytest.approx([(8 * a + 8 * b + 3 * c) / 19, d])
    assert some.series("flops")[-1] == 27 * 6 * 16 * 28


@pytest.mark.slow
def test_a_callback_can_end_an_epoch(tmp_path):
    run = fit(tmp_path, "toy", "--data.prefetch", 2, *act("end-epoch", 3))
    assert validated_steps(run) == [3, 43]
    assert (run.summary["epoch"], run.summary["samples"]) == (2, 24 + 320)


def test_one_ranks_request_reaches_all_after_the_next_step(tmp_path):
    job = ["toy", "--devices", 3, "--probe.rank", 2]
    assert fit(tmp_path / "save", *job, *act("save", 4), "--no-plugin=ckpt").checkpoints == [5]
    finished = fit(tmp_path / "finish", *job, *act("finish", 4))
    assert (finished.summary["status"], finished.summary["step"]) == ("finished", 5)
    assert validated_steps(finished) == [5]


def test_max_time_stops_resumably(tmp_path):
    job = ["toy", "--devices", 2, "--max-epochs", 10**15, "--max-time", "2s"]
    run = fit(tmp_path, *job, status=75)
    assert run.summary["status"] == "stopped"
    assert run.checkpoints[-1] == run.summary["step"]


def test_a_stream_needs_a_length_only_for_schedules_that_do(tmp_path):
    assert fit(tmp_path / "constant", "toy", "--model.stream").summary["step"] == 80
    run = fit(tmp_path / "cosine", "toy", "--model.stream", "--sched.name", "cosine", status=2)
    assert "--sched.total or --max-steps" in run.stderr


@pytest.mark.parametrize("stream", [[], ["--model.stream"]])
def test_no_training_samples_is_an_error(tmp_path, stream):
    assert (
        "no training samples"
        in fit(tmp_path, "toy", "--model.samples", 0, *stream, status=1).stderr
    )


def test_an_empty_validation_stream_is_no_validation(tmp_path):
    assert validated_steps(fit(tmp_path, "toy", "--model.stream", "--model.val-samples", 0)) == []


def test_the_benchmarks_empty_model_trains_and_times_its_own_share(tmp_path):
    run = fit(tmp_path, "empty", "--max-steps=100", "--model.bare-steps=10")
    assert "backward and update alone" in run.stderr
    # The weight is the loss, and AdamW moves it by the rate in every step.
    assert run.series("train/loss") == pytest.approx([-0.0245, -0.0745], rel=1e-2)
