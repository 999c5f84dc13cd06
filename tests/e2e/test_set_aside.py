"""A run's history, table, media and events are set aside whole, and in one place."""

import shutil

import pytest

from harness import dshost, fit

BARE = ["toy", "--max-steps", "12", "--log-every", "1", "--plugin", "ckpt", "--ckpt.every", "4"]
BARE += ["--ckpt.keep", "0"]
JOB = [*BARE, "--plugin", "gallery", "--plugin", "tensorboard"]


def records(directory):
    paths = [
        path for name in ("metrics.*", "media/*", "media/*/*") for path in directory.glob(name)
    ]
    paths += directory.glob("tensorboard/*")
    return {path.relative_to(directory): path.read_bytes() for path in paths if path.is_file()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("original"), *JOB).directory


@pytest.fixture
def used(tmp_path, original):
    return shutil.copytree(original, tmp_path / "run", symlinks=True)


@pytest.mark.parametrize("job", [JOB, [*BARE, "--no-plugin", "logger"]], ids=["alike", "unwatched"])
def test_a_new_run_moves_all_of_the_old_one(used, original, job):
    fit(used, *job, "--resume", "never", "--max-steps", 1)
    before = records(original)
    assert {path.suffix for path in before} >= {".jsonl", ".csv", ".png", ".wav", ".hparams"}
    assert records(used / "set-aside" / "run-1") == before
    assert [path.name for path in (used / "set-aside").iterdir()] == ["run-1"]
    assert not set(records(used).values()) & set(before.values())


def test_going_back_keeps_all_that_it_cuts(used, original):
    fit(used, *JOB, "--resume", used / "checkpoints/step-00000004", "--stop-at-step", 5, status=75)
    assert records(used / "set-aside" / "after-step-4-1") == records(original)


def test_going_back_keeps_the_future_though_the_first_try_could_not(used, original):
    (used / "summary.json").unlink()
    (used / "set-aside").write_text("in the way")
    back = [*JOB, "--resume", used / "checkpoints/step-00000004", "--stop-at-step", 5]
    fit(used, *back, status=1)
    (used / "set-aside").unlink()
    fit(used, *back, status=75)
    assert records(used / "set-aside" / "after-step-4-1") == records(original)


def test_events_that_outlived_their_run_are_not_cleared(tmp_path, original):
    shutil.copytree(original / "tensorboard", tmp_path / "tensorboard")
    before = records(tmp_path)
    test = ["test", "--run-dir", tmp_path, "--plugin", "tensorboard", "toy"]
    test += ["--init-from", original / "model.safetensors"]
    assert "tensorboard would be overwritten" in dshost(*test, status=2).stderr
    fit(tmp_path, *JOB)
    assert records(tmp_path / "set-aside" / "run-1") == before


def test_the_users_own_folders_of_those_names_stay(tmp_path):
    mine = [tmp_path / "media" / "cat.png", tmp_path / "tensorboard" / "events.out.tfevents.1.host"]
    for path in mine:
        path.parent.mkdir()
        path.write_text("mine")
    for _ in range(2):
        fit(tmp_path, *BARE, "--resume", "never")
    assert (tmp_path / "set-aside" / "run-1").is_dir()
    assert [path.read_text() for path in mine] == ["mine", "mine"]
