"""`profile` accounts for a run's time, and its trace is in Chrome's format."""

import itertools
import json
import re

import pytest

from harness import fit

PHASES = ["data", "forward", "backward", "wait", "update", "validation", "checkpoint", "other"]


def train(directory, options="", **keywords):
    fixed = "toy --plugin profile --max-steps 20 --val-every 10"
    return fit(directory, *fixed.split(), *options.split(), **keywords)


def read(run, name):
    return json.loads((run.directory / "profile" / name).read_text())


def spans(run, rank=0):
    events = read(run, f"rank-{rank}.trace.json")["traceEvents"]
    return [event for event in events if event["ph"] == "X"]


def traced_steps(run, phase):
    return sorted({span["args"]["step"] for span in spans(run) if span["name"] == phase})


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return train(tmp_path_factory.mktemp("profile"), "--devices 2 --plugin ckpt")


@pytest.mark.parametrize("rank", [0, 1])
def test_every_phase_has_its_time_and_the_trace_adds_up_to_it(two_ranks, rank):
    report = read(two_ranks, f"rank-{rank}.json")
    assert (report["rank"], report["steps"], list(report["seconds"])) == (rank, 20, PHASES)
    assert all(seconds > 0 for seconds in report["seconds"].values())
    assert report["peak_resident_bytes"] > 10 * 2**20
    for phase in PHASES[:-1]:
        traced = sum(span["dur"] for span in spans(two_ranks, rank) if span["name"] == phase)
        assert traced / 1e6 == pytest.approx(report["seconds"][phase])


def test_one_table_shows_the_mean_and_the_most_over_ranks(two_ranks):
    reports = [read(two_ranks, f"rank-{rank}.json") for rank in (0, 1)]
    for phase in PHASES:
        row = rf"\b{phase} +([\d.]+) +[\d.]+% +[\d.]+ +([\d.]+) \(rank (\d)\)"
        [(mean, most, rank)] = re.findall(row, two_ranks.stderr)
        seconds = [report["seconds"][phase] for report in reports]
        assert (mean, most) == (f"{sum(seconds) / 2:.3f}", f"{max(seconds):.3f}")
        assert seconds[int(rank)] == max(seconds)
    peak = max(report["peak_resident_bytes"] for report in reports) >> 20
    assert f"peak resident memory: {peak} MiB" in two_ranks.stderr


def test_a_trace_names_its_rank_and_has_no_overlap_for_perfetto_to_drop(two_ranks):
    events = read(two_ranks, "rank-1.trace.json")["traceEvents"]
    assert (events[0]["name"], events[0]["args"]) == ("process_name", {"name": "rank 1"})
    assert {event["pid"] for event in events} == {1}
    for earlier, later in itertools.pairwise(spans(two_ranks, 1)):
        assert earlier["dur"] >= 0
        assert round((earlier["ts"] + earlier["dur"]) * 1000) <= round(later["ts"] * 1000)


def test_the_window_limits_the_trace(tmp_path):
    run = train(tmp_path, "--profile.trace-start 8 --profile.trace-steps 4")
    for phase in ("data", "forward", "backward", "update"):
        assert traced_steps(run, phase) == [9, 10, 11, 12]
    assert traced_steps(run, "validation") == [10]


def test_the_cap_cuts_the_trace_and_says_so(tmp_path):
    run = train(tmp_path, "--profile.max-events 7")
    dropped = read(run, "rank-0.trace.json")["otherData"]["dropped_events"]
    assert len(spans(run)) == 7
    assert f"lacks its last {dropped} events" in run.stderr


def test_a_resumed_run_is_profiled_from_where_it_resumed(tmp_path):
    train(tmp_path, "--stop-at-step 12", status=75)
    run = train(tmp_path, "--profile.trace-steps 2")
    assert (read(run, "rank-0.json")["steps"], traced_steps(run, "forward")) == (8, [13, 14])


def test_a_failed_run_leaves_its_trace(tmp_path):
    run = train(tmp_path, "--data.shuffle=false --model.poison 20", status=1)
    assert traced_steps(run, "forward") == [1, 2, 3]


def test_profiling_does_not_change_the_weights(tmp_path, two_ranks):
    plain = fit(tmp_path, *["toy", "--max-steps", "20", "--devices", "2"])
    assert plain.weights_hash == two_ranks.weights_hash
