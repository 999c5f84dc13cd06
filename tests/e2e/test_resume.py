"""A run that is stopped and resumed is the run that was never stopped."""

import random
import re
import shutil

import numpy as np
import pytest
import xxhash
from safetensors.numpy import save_file

from harness import Run, dshost, fingerprint, fit

EVERYTHING = [
    *("toy", "--model.samples", 108, "--model.dropout", 0.2, "--model.extras", "--model.carry"),
    *("--model.norm", "local", "--batch-size", 4, "--accumulate", 2, "--max-epochs", 12),
    *("--precision", "fp16", "--loss-scale", 2**19, "--loss-scale-window", 4, "--clip-norm", 1),
    *("--optim.lr", 0.1, "--sched.name", "plateau", "--sched.patience", 1, "--sched.factor", 0.5),
    *("--val-every", 3, "--log-every", 4, "--ddp.bucket-mb", 0.0005, "--plugin", "ddp"),
    *("--plugin", "early-stop", "--early-stop.patience", 4, "--early-stop.min-delta", 0.05),
    *("--plugin", "ckpt", "--ckpt.every", 5, "--ckpt.top-k", 2, "--ckpt.keep", 1),
    *("--ckpt.permanent-start", 2, "--ckpt.permanent-every", 7),
    *("--plugin", "probe", "--probe.count"),
]


def stop_in(event, step, ranks):
    """A SIGTERM to the last rank alone."""
    where = ["--probe.event", event, "--probe.step", step, "--probe.rank", ranks - 1]
    return ["--probe.action", "term", *where]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_stops_at_random_places_change_nothing(tmp_path, ranks):
    job = [*EVERYTHING, "--devices", ranks]
    if ranks == 1:
        job = [word for word in job if word not in ("--ddp.bucket-mb", 0.0005)]
        job[job.index("ddp")] = "single"
    unbroken = fit(tmp_path / "unbroken", *job)
    last = unbroken.summary["step"]
    assert unbroken.summary["stopped_early"]
    assert unbroken.summary["skipped_steps"] > 0
    assert unbroken.summary["epoch"] >= 1
    assert len(set(unbroken.series("lr"))) > 1

    choice = random.Random(ranks)
    for step in sorted(choice.sample(range(1, last - 1, 2), 7)):
        in_validation = step % 3 == 0
        ways = [["--stop-at-step", step], stop_in("step-start", step, ranks)]
        stop = stop_in("eval-start", step, ranks) if in_validation else choice.choice(ways)
        fit(tmp_path / "run", *job, *stop, status=75)
    fit(tmp_path / "run", *job, *stop_in("eval-start", last, ranks), status=75)
    resumed = fit(tmp_path / "run", *job)
    assert "bit for bit" not in resumed.stderr
    assert fingerprint(resumed) == fingerprint(unbroken)


@pytest.mark.parametrize("stream", [[], ["--model.stream"]])
def test_stops_before_the_first_step_and_around_an_epochs_end_change_nothing(tmp_path, stream):
    job = ["toy", "--model.dropout", 0.2, "--data.prefetch", 2, "--plugin", "probe", *stream]
    unbroken = fit(tmp_path / "unbroken", *job)
    for stop in (["--stop-at-step", 0], ["--stop-at-step", 39], stop_in("eval-batch", 40, 1)):
        fit(tmp_path / "run", *job, *stop, status=75)
    fit(tmp_path / "run", *job, "--stop-at-step", 40, status=75)
    resumed = fit(tmp_path / "run", *job)
    assert (resumed.weights_hash, resumed.history()) == (unbroken.weights_hash, unbroken.history())


def test_a_request_in_flight_survives_a_stop(tmp_path):
    job = ["toy", "--devices", 2, "--plugin", "probe", "--probe.action", "finish"]
    job += ["--probe.step", 6, "--probe.rank", 1]
    fit(tmp_path, *job, "--stop-at-step", 6, status=75)
    assert fit(tmp_path, *job).summary["step"] == 7


JOB = ["toy", "--model.dropout", 0.2, "--plugin", "ckpt", "--ckpt.every", 10, "--log-every", 5]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("unbroken"), *JOB)


@pytest.fixture(scope="module")
def stopped_original(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("stopped"), *JOB, "--stop-at-step", 25, status=75)


@pytest.fixture
def stopped(tmp_path, stopped_original):
    """A run stopped at step 25, and then moved."""
    return shutil.copytree(stopped_original.directory, tmp_path / "moved", symlinks=True)


def contents(directory):
    files = (p for p in directory.rglob("*") if p.is_file() and p.parent.name != "logs")
    return {p: (p.read_bytes(), p.stat().st_ino) for p in files if p.name != ".lock"}


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_a_damaged_checkpoint_is_passed_over_with_a_warning_and_kept(stopped, unbroken):
    flip_a_byte(stopped / "checkpoints/last/optimizer.safetensors")
    run = fit(stopped, *JOB)
    assert "step-00000025" in run.stderr
    assert f"resuming from {stopped}/checkpoints/step-00000020" in run.stderr
    assert fingerprint(run) == fingerprint(unbroken)
    assert list(stopped.glob("**/set-aside/step-00000025*"))


def test_a_run_whose_checkpoints_are_all_damaged_fails_and_touches_nothing(stopped):
    for path in stopped.glob("checkpoints/step-*/model.safetensors"):
        flip_a_byte(path)
    before = contents(stopped)
    assert "model.safetensors" in fit(stopped, *JOB, status=1).stderr
    assert contents(stopped) == before


@pytest.mark.parametrize(
    ("change", "line"),
    [
        (["--optim.lr", 0.5], "optim.lr: 0.01 -> 0.5"),
        (["--optim.name", "sgd", "--optim.momentum", 0.9], 'optim.name: "adamw" -> "sgd"'),
        (["--model.samples", 300], "training samples: 320 -> 300"),
    ],
)
def test_changed_settings_are_refused_with_a_diff_unless_allowed(stopped, change, line):
    before = contents(stopped)
    assert line in fit(stopped, *JOB, *change, status=2).stderr
    assert contents(stopped) == before
    assert line in fit(stopped, *JOB, *change, "--allow-changes").stderr


def test_a_schedule_that_follows_metrics_makes_their_cadence_part_of_the_result(tmp_path):
    job = ["toy", "--sched.name", "plateau"]
    fit(tmp_path, *job, "--val-every", 5, "--stop-at-step", 7, status=75)
    assert "val-every: 5 -> 2" in fit(tmp_path, *job, "--val-every", 2, status=2).stderr


def test_other_logging_and_validation_just_go_on(stopped, unbroken):
    run = fit(stopped, *JOB, "--val-every", 3, "--no-plugin", "progress", "--plugin", "profile")
    assert run.weights_hash == unbroken.weights_hash


def test_a_finished_run_says_so_and_can_be_extended(tmp_path, unbroken):
    fit(tmp_path, *JOB, "--max-epochs", 1)
    before = contents(tmp_path)
    assert "already finished" in fit(tmp_path, *JOB, "--max-epochs", 1).stderr
    assert "seed: 0 -> 1" in fit(tmp_path, *JOB, "--max-epochs", 1, "--seed", 1, status=2).stderr
    assert contents(tmp_path) == before
    assert fit(tmp_path, *JOB).weights_hash == unbroken.weights_hash


def test_a_finished_run_without_a_checkpoint_is_never_trained_over(tmp_path):
    fit(tmp_path, "toy", "--max-steps", 5, "--no-plugin=ckpt")
    before = contents(tmp_path)
    assert "without a checkpoint" in fit(tmp_path, "toy", "--max-steps", 9, status=2).stderr
    assert contents(tmp_path) == before


def test_a_step_just_restored_is_not_saved_again(stopped):
    before = contents(stopped / "checkpoints")
    fit(stopped, *JOB, "--stop-at-step", 25, status=75)
    assert contents(stopped / "checkpoints") == before


def test_resume_never_starts_afresh_and_sets_the_earlier_run_aside(stopped, unbroken):
    history = (stopped / "metrics.jsonl").read_text()
    (stopped / "notes.txt").write_text("mine")
    assert fingerprint(fit(stopped, *JOB, "--resume", "never")) == fingerprint(unbroken)
    assert (stopped / "set-aside/run-1/metrics.jsonl").read_text() == history
    assert (stopped / "notes.txt").read_text() == "mine"
    dshost("ckpt", "verify", stopped / "set-aside/run-1/checkpoints/last")


def test_going_back_to_a_checkpoint_keeps_what_came_after(stopped, unbroken):
    history = (stopped / "metrics.jsonl").read_text()
    run = fit(stopped, *JOB, "--resume", stopped / "checkpoints/step-00000010")
    assert (run.weights_hash, run.history()) == (unbroken.weights_hash, unbroken.history())
    assert (stopped / "set-aside/after-step-10-1/metrics.jsonl").read_text() == history


def test_resuming_into_another_directory_leaves_the_first_alone(tmp_path, stopped, unbroken):
    before = contents(stopped)
    assert fit(tmp_path / "fork", *JOB, "--resume", stopped).weights_hash == unbroken.weights_hash
    assert contents(stopped) == before


def test_a_checkpoint_holds_what_the_model_attached(tmp_path):
    fit(tmp_path, "toy", "--model.carry", "--stop-at-step", 1, status=75)
    assert (tmp_path / "checkpoints/last/files/vocabulary.txt").read_text() == "a\nb\n"


def test_weights_that_an_update_made_infinite_are_never_published(tmp_path):
    job = ["toy", "--optim.name", "sgd", "--optim.lr", 1e38, "--optim.weight-decay", 1e10]
    for name, ending in (("saved", ["--stop-at-step", 1]), ("final", ["--max-steps", 1])):
        run = fit(tmp_path / name, *job, *ending, status=1)
        assert "is not finite" in run.stderr
        assert not list(run.directory.rglob("*.safetensors"))


def test_a_fork_that_stops_before_its_first_step_resumes_where_it_was_forked(
    tmp_path, stopped, unbroken
):
    fit(tmp_path / "fork", *JOB, "--resume", stopped, "--stop-at-step", 25, status=75)
    shutil.rmtree(stopped)
    run = fit(tmp_path / "fork", *JOB)
    assert "step-00000025" in run.stderr
    assert run.weights_hash == unbroken.weights_hash


def test_going_back_can_be_undone_from_what_was_set_aside(stopped, unbroken):
    back = ["--resume", stopped / "checkpoints/step-00000010", "--stop-at-step", 12]
    fit(stopped, *JOB, *back, status=75)
    run = fit(stopped, *JOB, "--resume", stopped / "checkpoints/set-aside/step-00000025")
    assert run.weights_hash == unbroken.weights_hash


def test_a_moved_runs_own_config_resumes_it_where_it_is_now(stopped, stopped_original, unbroken):
    before = contents(stopped_original.directory)
    dshost("--config", stopped / "config.json")
    assert Run(stopped).weights_hash == unbroken.weights_hash
    assert contents(stopped_original.directory) == before


def test_a_weights_only_save_never_replaces_the_checkpoint_that_resumes(tmp_path):
    job = ["toy", "--plugin", "ckpt", "--ckpt.weights-only", "--plugin", "probe"]
    fit(tmp_path, *job, *stop_in("eval-start", 40, 1), status=75)
    fit(tmp_path, *job, "--probe.action", "throw", "--probe.step", 42, status=1)
    assert "resuming from" in fit(tmp_path, *job).stderr


def test_other_data_of_the_same_size_is_refused(tmp_path):
    def write(shift):
        x = np.arange(800, dtype=np.float32).reshape(100, 8) / 800 + shift
        save_file({"x": x, "y": np.arange(100) % 4}, tmp_path / "train.safetensors")

    job = ["toy", "--plugin", "tensors", "--tensors.dir", tmp_path]
    write(0)
    fit(tmp_path / "run", *job, "--stop-at-step", 5, status=75)
    write(1)
    assert "training data" in fit(tmp_path / "run", *job, status=2).stderr
    write(0)
    fit(tmp_path / "run", *job)


def test_other_initial_weights_are_refused_but_the_same_need_not_be_named(
    tmp_path, unbroken, stopped
):
    job = [*JOB, "--init-from", unbroken.directory]
    fit(tmp_path / "run", *job, "--stop-at-step", 5, status=75)
    fit(tmp_path / "run", *JOB)
    assert "already finished" in fit(tmp_path / "run", *job).stderr
    assert "init-from" in fit(tmp_path / "run", *JOB, "--init-from", stopped, status=2).stderr


@pytest.mark.parametrize("limit", [["--max-steps", 24], ["--max-epochs", 0]])
def test_a_limit_behind_the_run_is_refused(stopped, limit):
    assert f"past {limit[0]}" in fit(stopped, *JOB, *limit, status=2).stderr


def test_an_allowed_change_of_order_begins_the_epoch_again(stopped):
    run = fit(stopped, *JOB, "--data.subset", 80, "--allow-changes")
    assert "this epoch begins again" in run.stderr
    assert run.summary["step"] == 25 + 2 * 10


def test_a_remainder_too_short_for_a_larger_step_ends_the_epoch(tmp_path):
    fit(tmp_path, "toy", "--data.drop-last", "--stop-at-step", 39, status=75)
    run = fit(tmp_path, "toy", "--data.drop-last", "--accumulate=2", "--allow-changes")
    assert run.summary["step"] == 39 + 20


def test_the_closing_validation_does_not_steer_a_run_that_is_extended(tmp_path):
    job = ["toy", "--plugin=ckpt", "--sched.name=plateau", "--sched.patience=0", "--val-every=10"]
    job += ["--sched.threshold=0.9"]
    fit(tmp_path / "run", *job, "--max-steps", 25)
    extended = fit(tmp_path / "run", *job, "--max-steps", 50)
    assert extended.weights_hash == fit(tmp_path / "unbroken", *job, "--max-steps", 50).weights_hash


def test_a_checkpoint_of_another_release_resumes_with_a_warning(stopped):
    release = dshost("--version").stdout.split()[1]
    manifest = stopped / "checkpoints/last/manifest.json"
    seal, rest = manifest.read_text().split("\n", 1)
    rest = rest.replace(f'"dshost": "{release}"', '"dshost": "0.9.0"')
    seal = re.sub("[0-9a-f]{16}", xxhash.xxh3_64_hexdigest(rest.encode()), seal)
    manifest.write_text(f"{seal}\n{rest}")
    assert f'warning:   dshost: "0.9.0" -> "{release}"' in fit(stopped, *JOB).stderr


def test_extending_a_run_stretches_its_schedule_and_says_so(tmp_path):
    job = ["toy", "--sched.name=linear", "--log-every=1"]
    fit(tmp_path, *job, "--max-steps", 10)
    run = fit(tmp_path, *job, "--max-steps", 20)
    assert "stretched from 10 to 20 steps" in run.stderr
    assert run.series("lr")[10:] == pytest.approx([0.01 * (20 - n) / 20 for n in range(10, 20)])


def test_skipped_steps_are_not_taken_for_a_change_of_length(tmp_path):
    job = ["toy", "--sched.name=cosine", "--model.samples=40", "--data.shuffle=false"]
    job += ["--model.poison=0", "--non-finite=skip"]
    assert fit(tmp_path, *job, "--stop-at-step=2", status=75).summary["skipped_steps"] == 1
    assert "the schedule is" not in fit(tmp_path, *job, "--stop-at-step=3", status=75).stderr
    assert "to 14 steps" in fit(tmp_path, *job, "--max-epochs=3").stderr


def test_a_run_that_stopped_early_goes_on_when_resumed_by_name(tmp_path):
    fit(tmp_path, *JOB, "--plugin=probe", "--probe.action=finish", "--probe.step=7")
    assert "--resume last continues it" in fit(tmp_path, *JOB).stderr
    assert fit(tmp_path, *JOB, "--resume=last").summary["step"] == 80


def test_every_invocation_makes_a_step_however_short_its_time(tmp_path):
    job = ["toy", "--val-every=1", "--max-time=0"]
    assert [fit(tmp_path, *job, status=75).summary["step"] for _ in range(3)] == [1, 2, 3]
