"""metrics.csv holds what metrics.jsonl does, in a form that spreadsheets read as meant."""

import csv

from harness import fit

BASE = ["toy", "--max-steps", "20", "--log-every", "1", "--val-every", "5", "--plugin", "scripted"]
SAVING = [*BASE, "--plugin", "ckpt", "--ckpt.every", "5"]


def table(run, name="metrics.csv"):
    with (run.directory / name).open(newline="", encoding="utf-8-sig") as file:
        header, *lines = csv.reader(file, strict=True)
    return [
        {name: float(cell) for name, cell in zip(header, line, strict=True) if cell}
        for line in lines
    ]


def test_columns_that_appear_later_leave_earlier_cells_empty(tmp_path):
    run = fit(tmp_path, *BASE)
    assert table(run) == run.rows
    text = (tmp_path / "metrics.csv").read_bytes()
    assert text.startswith(b"step,epoch,")
    assert text.count(b"\r\n") == text.count(b"\n") == len(run.rows) + 1


def test_it_is_up_to_date_at_a_kill_and_one_history_after_it(tmp_path):
    killed = fit(tmp_path, *SAVING, "--scripted.kill-at", 14, status=1)
    assert table(killed) == killed.rows
    with (tmp_path / "metrics.csv").open("a") as file:
        file.write("14,0,1")
    run = fit(tmp_path, *SAVING)
    assert table(run) == run.rows
    assert [row["step"] for row in table(run) if "lr" in row] == list(range(1, 21))


def test_an_odd_name_stays_text(tmp_path):
    name = '=a "b",\\c\t%s/é損\r\n'
    run = fit(tmp_path, *BASE, "--scripted.name", name, "--scripted.scores=-1,2,3,1e-300")
    assert [row["'" + name] for row in table(run) if "val/loss" in row] == [-1, 2, 3, 1e-300]
    assert (tmp_path / "metrics.csv").read_bytes().startswith(b"\xef\xbb\xbfstep,")


def test_a_file_that_is_not_this_runs_is_kept(tmp_path):
    (tmp_path / "metrics.csv").write_text("mine")
    first = fit(tmp_path, *BASE).rows
    run = fit(tmp_path, *BASE, "--resume", "never", "--optim.lr", 0.1)
    assert (tmp_path / "metrics.earlier-1.csv").read_text() == "mine"
    assert table(run, "set-aside/run-1/metrics.csv") == first
    assert table(run) == run.rows


def test_a_file_that_cannot_be_written_catches_up_later(tmp_path):
    fit(tmp_path, *BASE, "--stop-at-step", 6, status=75)
    path = tmp_path / "metrics.csv"
    path.unlink()
    path.mkdir()
    stopped = fit(tmp_path, *BASE, "--stop-at-step", 12, status=75)
    assert stopped.stderr.count(f"cannot write {path}: Is a directory") == 1
    path.rmdir()
    run = fit(tmp_path, *BASE)
    assert table(run) == run.rows
