"""What `ckpt` saves and what it keeps."""

import shutil

import pytest

from harness import Run, dshost, fit

# One validation every five steps: the best are at steps 10, 25 and 15, and the highest at 30.
SCORED = (
    "--val-every 5 --plugin scripted --scripted.scores 5,1,3,nan,2,9,6,4 --ckpt.monitor val/score "
)


def train(directory, options="", **keywords):
    """Forty steps in four epochs."""
    fixed = "toy --plugin ckpt --model.samples 80 --max-epochs 4"
    return fit(directory, *fixed.split(), *options.split(), **keywords)


def linked(run, name):
    return int((run.directory / "checkpoints" / name).resolve(strict=True).name[5:])


def path_of(run, step):
    return run.directory / "checkpoints" / f"step-{step:08}"


def test_by_default_it_keeps_the_last_three_epochs_and_links_the_lowest_loss(tmp_path):
    run = train(tmp_path)
    _, best = min((row["val/loss"], row["step"]) for row in run.rows if "val/loss" in row)
    assert run.checkpoints == sorted({20, 30, 40, best})
    assert (linked(run, "best"), linked(run, "last")) == (best, 40)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ("--ckpt.keep 0 --ckpt.every 12", [10, 12, 20, 24, 30, 36, 40]),
        ("--ckpt.keep 0 --ckpt.every-epochs 3", [30, 40]),
        ("--ckpt.keep 0 --ckpt.every-epochs 0 --max-steps 27", [27]),
        ("--ckpt.keep 2 --ckpt.every 3", [39, 40]),
        ("--ckpt.keep 1 --ckpt.permanent-start 17 --ckpt.permanent-every 8", [17, 25, 33, 40]),
    ],
)
def test_periodic_saves(tmp_path, options, steps):
    assert train(tmp_path, f"--ckpt.top-k 0 {options}").checkpoints == steps


def test_without_validation_there_is_no_best_and_no_complaint(tmp_path):
    run = train(tmp_path, "--limit-val-batches 0")
    assert run.checkpoints == [20, 30, 40]
    assert not (tmp_path / "checkpoints" / "best").is_symlink()
    assert "best" not in run.stderr.replace(str(tmp_path), "")


@pytest.mark.parametrize("ranks", [1, 2])
def test_rank_zeros_clock_saves_on_every_rank(tmp_path, ranks):
    options = f"--devices {ranks} --ckpt.top-k 0 --ckpt.keep 0 --ckpt.every-epochs 0 --max-steps 6"
    always = train(tmp_path / "always", f"{options} --ckpt.every-minutes 1e-12")
    assert set(always.checkpoints) >= {2, 3, 4, 5, 6}
    assert train(tmp_path / "never", f"{options} --ckpt.every-minutes 1e6").checkpoints == [6]


@pytest.mark.parametrize(
    ("options", "steps", "best"),
    [
        ("--ckpt.keep 1 --ckpt.top-k 3", [10, 15, 25, 40], 10),
        ("--ckpt.keep 1 --ckpt.top-k 2 --ckpt.mode max", [30, 35, 40], 30),
        ("--ckpt.best-only=true --ckpt.top-k 2", [10, 25], 10),
    ],
)
def test_the_best_are_kept(tmp_path, options, steps, best):
    run = train(tmp_path, SCORED + options)
    assert (run.checkpoints, linked(run, "best")) == (steps, best)


def test_the_best_checkpoint_holds_the_weights_that_were_scored(tmp_path):
    run = train(tmp_path, SCORED + "--ckpt.mode max --ckpt.every-epochs 0")
    dshost("validate", "--run-dir", tmp_path, "--resume", "best", "--threads", 1, "toy")
    scored = [row["val/loss"] for row in run.rows if row["step"] == 30 and "val/loss" in row]
    assert Run(tmp_path / "validate").series("val/loss") == scored


def test_a_training_metric_can_rank_them(tmp_path):
    run = train(tmp_path, "--ckpt.monitor train/loss --log-every 3 --limit-val-batches 0")
    assert linked(run, "best") == min((row["train/loss"], row["step"]) for row in run.rows)[1]


def test_weights_only_saves_are_smaller_and_leave_the_resume_point_alone(tmp_path):
    options = "--ckpt.weights-only=true --ckpt.top-k 0 --ckpt.keep 1"
    train(tmp_path, f"{options} --stop-at-step 15", status=75)
    run = train(tmp_path, options)
    assert (run.checkpoints, linked(run, "last")) == ([15, 40], 15)
    whole, light = (sum(f.stat().st_size for f in path_of(run, s).iterdir()) for s in (15, 40))
    assert light < whole * 0.7


@pytest.mark.parametrize("ranks", [1, 2])
def test_stops_and_kills_change_neither_the_best_nor_the_permanent(tmp_path, ranks):
    options = SCORED + f"--devices {ranks} --global-batch-size 8 --ckpt.keep 1 --ckpt.top-k 3"
    options += " --ckpt.permanent-every 13"
    unbroken = train(tmp_path / "unbroken", options)
    broken = tmp_path / "broken"
    train(broken, f"{options} --stop-at-step 7", status=75)
    train(broken, f"{options} --scripted.interrupt-at 15", status=75)
    train(broken, f"{options} --scripted.kill-at 26", status=1)
    train(broken, f"{options} --stop-at-step 35", status=75)
    run = train(broken, options)
    assert run.checkpoints == unbroken.checkpoints == [10, 13, 15, 25, 26, 39, 40]
    assert linked(run, "best") == 10
    for step in run.checkpoints:
        weights = [(path_of(r, step) / "model.safetensors").read_bytes() for r in (run, unbroken)]
        assert weights[0] == weights[1]


def test_a_restart_finishes_the_pruning_that_a_kill_cut_short(tmp_path):
    options = "toy --model.samples 80 --max-epochs 4 --plugin scripted --plugin ckpt --ckpt.keep 1"
    killed = fit(tmp_path, *options.split(), "--scripted.kill-at-commit", 40, status=1)
    assert (killed.checkpoints, linked(killed, "best")) == ([30, 40], 30)
    run = fit(tmp_path, *options.split())
    assert (run.checkpoints, linked(run, "best")) == ([40], 40)


@pytest.mark.parametrize(
    ("step", "stop"),
    [
        (20, "--ckpt.every 10 --stop-at-step"),
        (20, "--scripted.interrupt-at"),
        (40, "--scripted.interrupt-at"),
    ],
)
def test_a_restored_step_is_not_saved_again(tmp_path, step, stop):
    stopped = train(tmp_path, f"{SCORED} {stop} {step}", status=75)
    manifest = path_of(stopped, step) / "manifest.json"
    written = manifest.stat().st_mtime_ns
    train(tmp_path, SCORED + "--ckpt.every 10 --ckpt.keep 0")
    assert manifest.stat().st_mtime_ns == written


def test_permanent_checkpoints_outlive_the_option(tmp_path):
    options = "--ckpt.top-k 0 --ckpt.keep 1"
    train(tmp_path, f"{options} --ckpt.permanent-every 7 --stop-at-step 16", status=75)
    assert train(tmp_path, options).checkpoints == [7, 14, 40]


def test_permanent_checkpoints_outlive_a_spell_without_the_plugin(tmp_path):
    options = "--ckpt.top-k 0 --ckpt.keep 1"
    train(tmp_path, f"{options} --ckpt.permanent-every 7 --stop-at-step 16", status=75)
    fit(
        tmp_path,
        *["toy", "--model.samples", "80", "--max-epochs", "4", "--stop-at-step", "22"],
        "--no-plugin=ckpt",
        status=75,
    )
    assert train(tmp_path, options).checkpoints == [7, 14, 16, 22, 40]


@pytest.mark.parametrize(
    ("change", "steps", "best"),
    [
        ("--ckpt.top-k 1", [10, 40], 10),
        ("--ckpt.top-k 4", [10, 15, 25, 40], 10),
        ("--ckpt.top-k 1 --ckpt.mode max", [30, 40], 30),
    ],
)
def test_a_moved_run_goes_on_with_changed_rules(tmp_path, change, steps, best):
    options = SCORED + "--ckpt.keep 1"
    train(tmp_path / "old", f"{options} --ckpt.top-k 2 --stop-at-step 22", status=75)
    run = train((tmp_path / "old").rename(tmp_path / "new"), f"{options} {change}")
    assert (run.checkpoints, linked(run, "best")) == (steps, best)


def test_a_mistyped_monitor_lists_the_metrics_and_costs_no_checkpoint(tmp_path):
    before = train(tmp_path, SCORED + "--ckpt.top-k 3 --stop-at-step 22", status=75).checkpoints
    run = train(
        tmp_path,
        SCORED.replace("val/score", "val/scor") + "--ckpt.keep 1 --ckpt.mode min",
        status=2,
    )
    assert "no metric 'val/scor'" in run.stderr
    assert "val/accuracy, val/loss, val/score" in run.stderr
    assert run.checkpoints == before


def test_a_best_checkpoint_deleted_by_hand_makes_way_for_the_next(tmp_path):
    stopped = train(tmp_path, SCORED + "--stop-at-step 22", status=75)
    shutil.rmtree(path_of(stopped, 10))
    assert linked(train(tmp_path, SCORED), "best") == 25


def test_checkpoints_of_other_runs_are_never_deleted(tmp_path):
    other = train(tmp_path / "other", "--max-steps 3")
    run = train(tmp_path / "run", "--ckpt.top-k 0 --stop-at-step 12", status=75)
    shutil.copytree(path_of(other, 3), path_of(run, 3))
    assert train(run.directory, "--ckpt.top-k 0 --ckpt.keep 1").checkpoints == [3, 40]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--ckpt.best-only=true --ckpt.every 5", "--ckpt.every"),
        ("--ckpt.permanent-start 5", "--ckpt.permanent-every"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(tmp_path, options, named):
    assert named in train(tmp_path, options, status=2).stderr
