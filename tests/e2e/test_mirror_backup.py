"""The mirror as a backup: whatever either side loses, the run goes on from the newest left."""

import os
import shutil

import pytest

from harness import ROOT, Run, dshost, fingerprint, fit
from mirrors import SCORED, contents, mirrored_steps, stop_at, train

NEWEST = "checkpoints/step-00000027/model.safetensors"


def job(restarted):
    return {
        "TEST_CLUSTER_COUNT": "1",
        "TEST_CLUSTER_JOB": "7",
        "TEST_CLUSTER_RESTARTED": str(int(restarted)),
    }


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return fingerprint(fit(tmp_path_factory.mktemp("unbroken"), *SCORED))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    place = tmp_path_factory.mktemp("stopped")
    stop_at(27, place / "live" / "run", place / "live" / "mirror")
    (place / "live").rename(place / "kept")
    return place


@pytest.fixture
def stopped(original):
    """A run directory and its mirror, with steps 10, 20 and 27, where they were made."""
    live = shutil.copytree(original / "kept", original / "live", symlinks=True)
    yield live / "run", live / "mirror"
    shutil.rmtree(live)


def lose_everything_but_names(directory):
    for path in [*directory.glob("checkpoints/step-*/model.*"), *directory.glob("metrics.*")]:
        path.unlink()


LOSSES = {
    "a bit": lambda directory: flip_a_bit(directory / NEWEST),
    "the newest and the best": lambda directory: [
        shutil.rmtree(directory / f"checkpoints/step-000000{step}") for step in (10, 27)
    ],
    "a file of each, and the history": lose_everything_but_names,
    "half of the history": lambda directory: os.truncate(directory / "metrics.jsonl", 1000),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_what_the_directory_has_lost_comes_from_the_mirror(stopped, unbroken, loss):
    directory, mirror = stopped
    LOSSES[loss](directory)
    resumed = train(directory, mirror)
    assert f"resuming from {directory}/checkpoints/step-00000027" in resumed.stderr
    assert fingerprint(resumed) == unbroken
    assert mirrored_steps(mirror) == [10, 30, 40]
    dshost("ckpt", "verify", directory)


def test_a_damaged_best_checkpoint_that_is_asked_for_comes_from_the_mirror(stopped):
    directory, mirror = stopped
    flip_a_bit(directory / "checkpoints/best/model.safetensors")
    assert "going back to step 10" in stop_at(12, directory, mirror, "--resume", "best").stderr


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_checkpoint_that_is_damaged_everywhere_is_passed_over(stopped, unbroken, is_lost):
    directory, mirror = stopped
    flip_a_bit(next(mirror.iterdir()) / NEWEST)
    flip_a_bit(directory / NEWEST)
    if is_lost:
        shutil.rmtree(directory)
    resumed = train(directory, mirror)
    assert "skipping checkpoints/step-00000027 in the mirror" in resumed.stderr
    assert f"resuming from {directory}/checkpoints/step-00000020" in resumed.stderr
    assert "is up to date" in resumed.stderr
    assert fingerprint(resumed) == unbroken


def test_a_run_that_went_back_without_its_mirror_is_not_brought_forward_again(stopped):
    directory, mirror = stopped
    fit(directory, *SCORED, "--resume", "best", "--stop-at-step", 12, status=75)
    shutil.rmtree(directory / "checkpoints" / "set-aside")
    assert "restoring" not in stop_at(13, directory, mirror).stderr
    shutil.rmtree(directory)
    assert "step-00000013" in stop_at(14, directory, mirror).stderr


@pytest.mark.parametrize("mishap", ["exit 5", pytest.param("sleep 12", marks=pytest.mark.slow)])
def test_a_read_that_fails_or_is_slow_does_not_cost_a_checkpoint(stopped, tmp_path, mishap):
    directory, mirror = stopped
    shutil.rmtree(directory / "checkpoints/step-00000027")
    rclone = tmp_path / "rclone"
    real = shutil.which("rclone")
    rclone.write_text(f'#!/bin/sh\nmkdir "$0.once" 2>/dev/null && {mishap}\nexec {real} "$@"\n')
    rclone.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert "step-00000027" in stop_at(28, directory, f":local:{mirror}", env=env).stderr
    assert (tmp_path / "rclone.once").exists()


def test_a_mirror_that_cannot_be_read_stops_a_run_that_has_checkpoints(stopped):
    directory, mirror = stopped
    before = contents(directory / "checkpoints")
    shutil.rmtree(mirror)
    mirror.write_text("not a folder")
    assert "cannot be read" in train(directory, mirror, status=1).stderr
    assert contents(directory / "checkpoints") == before


@pytest.mark.parametrize(
    ("lost", "restarted"),
    [("", True), ("checkpoints", False), ("checkpoints/step-00000027", False), ("logs", True)],
)
def test_a_run_that_has_started_does_not_take_an_empty_mirror_at_its_word(stopped, lost, restarted):
    directory, mirror = stopped
    shutil.rmtree(directory / lost)
    shutil.rmtree(mirror)
    assert "mount it" in train(directory, mirror, env=job(restarted), status=1).stderr
    assert not mirror.exists()


def test_a_mirror_that_was_emptied_is_filled_again_from_an_intact_directory(stopped):
    directory, mirror = stopped
    shutil.rmtree(mirror)
    assert "has lost its copy" in stop_at(28, directory, mirror).stderr
    assert mirrored_steps(mirror) == Run(directory).checkpoints


@pytest.mark.parametrize("resume", ["auto", "never"])
def test_a_job_that_is_requeued_before_it_has_saved_starts(tmp_path, resume):
    directory, mirror = tmp_path / "run", tmp_path / "mirror"
    # It fails while it builds the model, which is before the first copy.
    weights = tmp_path / "weights.safetensors"
    weights.write_text("no weights")
    train(directory, mirror, "--resume", resume, "--init-from", weights, env=job(False), status=1)
    assert list(mirror.glob("*/catalog-*")) == []
    shutil.rmtree(directory)
    assert stop_at(3, directory, mirror, "--resume", resume, env=job(True)).checkpoints == [3]
    assert len(list(mirror.iterdir())) == 1


def test_a_requeued_job_that_began_at_a_path_goes_on_from_its_mirror(stopped, tmp_path):
    source, _ = stopped
    directory, mirror = tmp_path / "run", tmp_path / "mirror"
    stop_at(33, directory, mirror, "--resume", source, env=job(False))
    shutil.rmtree(directory)
    resumed = stop_at(34, directory, mirror, "--resume", source, env=job(True))
    assert f"resuming from {directory}/checkpoints/step-00000033" in resumed.stderr


def test_a_mirror_that_release_1_0_wrote_is_restored(tmp_path):
    """Made by these options and --stop-at-step=6, in /tmp/stored-run."""
    options = ["toy", "--model.samples=40", "--max-steps=16", "--max-epochs=9", "--val-every=2"]
    options += ["--log-every=1", "--optim.name=sgd", "--optim.lr=0.1", "--plugin=ckpt"]
    options += ["--ckpt.keep=2", "--plugin=tensorboard"]
    mirror = shutil.copytree(ROOT / "tests/abi/v1.0/mirror", tmp_path / "mirror")
    (folder,) = mirror.iterdir()
    chosen = ["--ckpt.mirror", mirror, "--ckpt.mirror-run", folder.name]
    resumed = fit(tmp_path / "run", *options, *chosen)
    assert f"resuming from {resumed.directory}/checkpoints/step-00000006" in resumed.stderr
    (events,) = folder.glob("tensorboard/*.values")
    assert (resumed.directory / "tensorboard" / events.name).read_bytes() == events.read_bytes()
    whole = fit(tmp_path / "whole", *options)
    for row, expected in zip(resumed.history(), whole.history(), strict=True):
        assert row == pytest.approx(expected, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 100)])
def test_a_finished_runs_weights_come_back_from_the_mirror(stopped, damage):
    directory, mirror = stopped
    weights = train(directory, mirror).directory / "model.safetensors"
    intact = weights.read_bytes()
    damage(weights)
    assert "already finished" in train(directory, mirror).stderr
    assert weights.read_bytes() == intact
