"""A run notices any change to its data: while it runs, between its parts, and between its ranks."""

import json
import os
import random
import shutil

import pytest

from harness import Run, fit
from processes import finish, free_port, held_at, launched

TINY = ["--model.layers=1", "--model.width=8", "--model.heads=1", "--model.context=16"]
TINY += ["--max-steps=20", "--limit-val-batches=1", "--batch-size=2", "--sanity-batches=0"]
SMALL, LARGE = 200_000, 300 << 20


def write_text(path, size):
    path.parent.mkdir(exist_ok=True)
    block = random.Random(0).randbytes(50_000).hex().encode()
    with path.open("wb") as file:
        for _ in range(size // len(block)):
            file.write(block)
    return path


def edit(path, offset=77_777):
    """Changes one byte, and hides that as far as a user can. Doing it again undoes it."""
    times = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        (byte,) = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def job(text, *more):
    return ["gpt", *TINY, "--model.data", text, *more]


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path / "train.txt", SMALL)


@pytest.mark.parametrize("machine", [[], ["--cpu.kernels=libtorch"]])
def test_one_changed_byte_stops_a_resume(tmp_path, text, machine):
    fit(tmp_path / "run", *job(text), "--stop-at-step=5", status=75)
    edit(text)
    assert "training data:" in fit(tmp_path / "run", *job(text, *machine), status=2).stderr
    fit(tmp_path / "run", *job(text, *machine), "--allow-changes")


def test_data_may_move_but_not_change_on_the_way(tmp_path, text):
    unbroken = fit(tmp_path / "unbroken", *job(text))
    fit(tmp_path / "run", *job(text), "--stop-at-step=5", status=75)
    moved = text.rename(tmp_path / "staged.txt")
    edit(moved)
    assert "training data:" in fit(tmp_path / "run", *job(moved), status=2).stderr
    edit(moved)
    assert fit(tmp_path / "run", *job(moved)).weights_hash == unbroken.weights_hash


def test_changed_validation_data_stops_a_resume(tmp_path, text):
    both = job(text, "--model.val-data", write_text(tmp_path / "val.txt", SMALL))
    fit(tmp_path / "run", *both, "--stop-at-step=5", status=75)
    edit(tmp_path / "val.txt")
    assert "validation data:" in fit(tmp_path / "run", *both, status=2).stderr


def test_nothing_is_saved_of_data_that_changes_under_a_run(tmp_path, text):
    with held_at(8, tmp_path / "run", *job(text), "--ckpt.every=5") as release:
        edit(text)
        assert "was modified while the run was reading it" in release(status=1)
    assert Run(tmp_path / "run").checkpoints == [5]
    edit(text)
    resumed = fit(tmp_path / "run", *job(text))
    assert resumed.weights_hash == fit(tmp_path / "unbroken", *job(text)).weights_hash


def test_a_file_that_is_touched_or_replaced_does_a_running_job_no_harm(tmp_path, text):
    unbroken = fit(tmp_path / "unbroken", *job(text))
    with held_at(8, tmp_path / "run", *job(text)) as release:
        text.touch()
        write_text(tmp_path / "other.txt", SMALL // 2).rename(text)
        release()
    assert Run(tmp_path / "run").weights_hash == unbroken.weights_hash


@pytest.mark.parametrize("size", [SMALL, pytest.param(LARGE, marks=pytest.mark.slow)])
def test_ranks_with_different_copies_are_refused(tmp_path, size):
    texts = [write_text(tmp_path / node / "train.txt", size) for node in "ab"]
    edit(texts[1], offset=size // 2)

    def node(number):
        place = {"RANK": number, "WORLD_SIZE": 2, "LOCAL_RANK": number, "LOCAL_WORLD_SIZE": 2}
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        return launched("--run-dir", tmp_path / "run", *job(texts[number]), **place, **meeting)

    port = free_port()
    with node(0) as first, node(1) as second:
        assert "the training data differs between ranks" in finish(first, 2) + finish(second, 2)


def test_large_data_is_read_again_only_when_it_may_have_changed(tmp_path):
    text, run = write_text(tmp_path / "train.txt", LARGE), tmp_path / "run"
    large = [*job(text), "--model.context=512", "--max-steps=100000"]

    def go_on(status=75):
        return fit(run, *large, "--max-time=0.001", status=status).stderr

    while not (run / "checkpoints/last").exists() or not is_hashed(run):
        fit(run, *large, "--max-time=3", status=75)
    assert "to make sure" not in go_on()

    shutil.copy(text, tmp_path / "copy.txt")
    (tmp_path / "copy.txt").rename(text)
    assert "to make sure" in go_on()
    assert "to make sure" not in go_on()

    edit(text, offset=LARGE // 2)
    assert "have changed" in go_on(status=2)


def is_hashed(run):
    record = json.loads((run / "checkpoints/last/manifest.json").read_text())["loop"]["data"]
    return record["train"]["hashed"] == record["train"]["size"]
