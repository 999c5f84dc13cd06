"""metrics.jsonl is exact, plain JSON, and one history however the run was restarted."""

import json
import subprocess

import pytest

from harness import dshost, fit

BASE = ["toy", "--max-steps", "20", "--log-every", "1", "--val-every", "5", "--plugin", "scripted"]
SAVING = [*BASE, "--plugin", "ckpt", "--ckpt.every", "5", "--ckpt.keep", "0"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("unbroken"), *SAVING)


def test_rows_carry_step_and_epoch_and_agree_with_the_summary(unbroken):
    assert [row["step"] for row in unbroken.rows if "train/loss" in row] == list(range(1, 21))
    assert [row["step"] for row in unbroken.rows if "val/loss" in row] == [5, 10, 15, 20]
    assert {row["epoch"] for row in unbroken.rows} == {0}
    assert unbroken.series("val/loss")[-1] == unbroken.summary["metrics"]["val/loss"]


def test_two_ranks_write_each_row_once(tmp_path, unbroken):
    assert fit(tmp_path, *BASE, "--devices", 2).series("step") == unbroken.series("step")


def test_odd_names_stay_text_and_non_finite_values_are_null(tmp_path):
    name = '=a "b",\\c\t%s/é損\n'
    scores = "--scripted.scores=0.30000000000000004,nan,inf,1e-300"
    run = fit(tmp_path, *BASE, "--scripted.name", name, scores)
    values = [value for row in run.rows for key, value in row.items() if key.endswith(name)]
    assert values == [0.30000000000000004, None, None, 1e-300]


def test_a_locale_with_a_decimal_comma_changes_nothing(tmp_path, unbroken):
    subprocess.run(["localedef", "-i", "de_DE", "-f", "ISO-8859-1", tmp_path / "de"], check=True)
    run = fit(tmp_path / "run", *BASE, "--scripted.locale", "de", env={"LOCPATH": str(tmp_path)})
    assert run.history() == unbroken.history()


def test_rows_survive_a_kill_and_are_not_repeated_after_it(tmp_path, unbroken):
    killed = fit(tmp_path, *SAVING, "--scripted.kill-at", 14, status=1)
    assert killed.series("step")[-1] == 13
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 14, "epo')
    assert fit(tmp_path, *SAVING).history() == unbroken.history()


def test_a_validation_that_runs_again_is_written_once(tmp_path, unbroken):
    fit(tmp_path, *BASE, "--scripted.interrupt-at", 10, status=75)
    fit(tmp_path, *BASE, "--scripted.kill-at", 13, status=1)
    assert fit(tmp_path, *BASE).history() == unbroken.history()


def test_a_shortened_file_keeps_its_whole_rows(tmp_path, unbroken):
    fit(tmp_path, *BASE, "--stop-at-step", 10, status=75)
    path = tmp_path / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:3]) + lines[3][:30])
    expected = [row for row in unbroken.history() if not 3 < row["step"] <= 10]
    assert fit(tmp_path, *BASE).history() == expected


def test_resuming_another_directorys_checkpoint_starts_at_its_step(tmp_path, unbroken):
    run = fit(tmp_path, *BASE, "--resume", unbroken.directory / "checkpoints" / "step-00000010")
    assert run.history() == [row for row in unbroken.history() if row["step"] > 10]


def test_a_checkpoint_made_without_the_logger_keeps_the_earlier_rows(tmp_path, unbroken):
    fit(tmp_path, *BASE, "--stop-at-step", 6, status=75)
    fit(tmp_path, *BASE, "--no-plugin", "logger", "--stop-at-step", 11, status=75)
    expected = [row for row in unbroken.history() if not 6 < row["step"] <= 11]
    assert fit(tmp_path, *BASE).history() == expected


def test_a_fresh_start_begins_a_new_file(tmp_path, unbroken):
    fit(tmp_path, *BASE, "--stop-at-step", 6, status=75)
    assert fit(tmp_path, *BASE, "--resume", "never").history() == unbroken.history()


def test_validating_leaves_the_training_history_alone(tmp_path):
    run = fit(tmp_path, *SAVING)
    before = run.rows
    dshost("validate", "--run-dir", tmp_path, "--threads", 1, "toy")
    assert run.rows == before
    row = json.loads((tmp_path / "validate" / "metrics.jsonl").read_text())
    assert row["val/loss"] == run.series("val/loss")[-1]


def test_a_file_that_cannot_be_written_fails_the_run(tmp_path):
    fit(tmp_path, *BASE, "--stop-at-step", 6, status=75)
    path = tmp_path / "metrics.jsonl"
    path.unlink()
    path.mkdir()
    assert f"cannot write {path}: Is a directory" in fit(tmp_path, *BASE, status=1).stderr
