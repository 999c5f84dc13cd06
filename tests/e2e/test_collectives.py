"""A step of ddp starts all its collectives before it waits for any, rows and buffers included."""

import re

import pytest

from harness import fit

# An epoch's last step has too few samples for the last rank.
JOB = ["toy", "--model.samples=38", "--global-batch-size=12", "--devices=3"]
JOB += ["--ddp.bucket-mb=1e-3", "--log-every=2", "--max-steps=11", "--limit-val-batches=0"]
JOB += ["--plugin=wiretap", "--batch-size=4", "--no-plugin=ckpt"]


def calls(run, rank):
    """For each step but the last, a letter for each collective started and a dot for each wait."""
    return (run.directory / f"collectives-{rank}").read_text().splitlines()[1:-1]


def rounds(step):
    return len(re.findall(r"\w+\.", step))


@pytest.fixture(scope="module")
def gathered(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("gathered"), *JOB, "--wiretap.promise=false")


def test_a_step_has_one_round_and_the_rows_are_the_same(tmp_path, gathered):
    run = fit(tmp_path, *JOB)
    for rank in range(3):
        steps = calls(run, rank)
        # The first row is still gathered afterwards.
        assert [rounds(step) for step in steps[2:]] == [1] * 8
    assert (run.history(), run.weights_hash) == (gathered.history(), gathered.weights_hash)


def test_buffers_travel_in_the_round_of_the_gradients(tmp_path):
    run = fit(tmp_path, *JOB, "--model.norm=local", "--model.samples=48")
    assert calls(run, 1)[2:4] == ["ssb...", "gssb...."]


def test_a_listener_that_may_log_late_makes_rows_wait_for_it(gathered):
    assert [rounds(step) > 1 for step in calls(gathered, 0)] == [False, True] * 5


@pytest.mark.parametrize("strategy", ["ddp", "zero1"])
def test_a_step_that_is_skipped_in_place_of_a_row_leaves_no_trace_in_the_next(tmp_path, strategy):
    job = [*JOB, "--data.shuffle=false", "--model.poison=13", "--non-finite=skip"]
    job = [word for word in job if not word.startswith("--ddp.")] + ["--plugin", strategy]
    early = fit(tmp_path / "early", *job)
    assert early.summary["skipped_steps"] > 2
    assert early.history() == fit(tmp_path / "late", *job, "--wiretap.promise=false").history()
