"""`dshost runs` and `dshost compare`."""

import json
import os
import shutil

import pytest

from harness import Run, dshost, fit
from reports import report, status
from searches import RATES, TOY, Gate, searching

RUN = ["toy", "--max-steps=12", "--val-every=4", "--log-every=1", "--optim.lr=0.01"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("project") / "runs"
    fit(root / "a", *RUN)
    fit(root / "sparse", *RUN, "--log-every=3")
    fit(root / "deep/er/fast", *RUN, "--optim.lr=0.1", "--stop-at-step=8", status=75)
    fit(root / "late", *RUN, "--stop-at-step=6", status=75)
    fit(root / "late", *RUN, "--optim.lr=0.002", "--allow-changes")
    dshost("test", "--config", root / "a/config.json")
    return root


def names(*arguments, cwd):
    return [run["path"] for run in report("runs", ".", *arguments, cwd=cwd)]


def test_runs_are_found_at_any_depth_sorted_and_filtered(runs):
    assert names(cwd=runs) == ["./a", "./deep/er/fast", "./late", "./sparse"]
    assert names("--sort=optim.lr", cwd=runs) == ["./late", "./a", "./sparse", "./deep/er/fast"]
    assert names("--state=stopped,dead", cwd=runs) == ["./deep/er/fast"]
    by_loss = names("--sort=val/loss", "--reverse", cwd=runs)
    losses = [Run(runs / name).summary["metrics"]["val/loss"] for name in by_loss]
    assert losses == sorted(losses, reverse=True) != sorted(losses)
    for direction in [], ["--reverse"]:
        assert names("--sort=test/loss", *direction, cwd=runs)[0] == "./a"

    table = dshost("runs", "--column=optim.lr", "--sort=step", cwd=runs.parent).stdout
    heading, first, *_ = map(str.split, table.splitlines())
    assert heading == [
        "run",
        "model",
        "state",
        "step",
        "train/loss",
        "val/loss",
        "optim.lr",
        "changed",
    ]
    assert [*first[:4], first[6]] == ["runs/deep/er/fast", "toy", "stopped", "8/12", "0.1"]


def test_one_call_of_squeue_finds_the_queued_runs_and_a_slow_one_is_given_up(runs, tmp_path):
    jobs = {"array": "7_2", "foreign": "8", "forgotten": "9", "garbled": "x", "requeued": "10"}
    for name, job in (jobs | {"finished": "10"}).items():
        source = "a" if name == "finished" else "deep/er/fast"
        record = shutil.copytree(runs / source, tmp_path / name) / "logs/invocation.json"
        slurm = {"slurm": {"id": job, "user": "ada"}}
        record.write_text(json.dumps(json.loads(record.read_text()) | slurm))
    squeue = tmp_path / "squeue"
    squeue.write_text(
        '#!/bin/sh\necho "$@" >> calls\n'
        "echo '7_2|12|ada|PENDING\n8|8|bob|PENDING\n10|10|ada|REQUEUED'\n"
    )
    squeue.chmod(0o755)
    where = {"cwd": tmp_path, "env": {"PATH": f"{tmp_path}:{os.environ['PATH']}"}}
    queued = report("runs", "--state=queued", **where)
    assert [run["path"] for run in queued] == ["./array", "./requeued"]
    (call,) = (tmp_path / "calls").read_text().splitlines()
    assert "--jobs=10,7_2,8,9" in call.split()

    squeue.write_text("#!/bin/sh\nexec sleep 600\n")
    listing = dshost("runs", **where)
    assert "squeue did not answer" in listing.stderr
    assert listing.stdout.count("stopped") == len(jobs)


def test_damaged_runs_do_not_spoil_the_table(runs, tmp_path):
    wrong_types = {"status": 3, "step": "x", "metrics": [1], "model": {}, "script": {"words": 1}}
    damage = {
        "cut": lambda path: path.write_text('{"status": "fin'),
        "deep": lambda path: path.write_text('{"a":' * 100_000 + "1" + "}" * 100_000),
        "folder": lambda path: path.mkdir(),
        "pipe": os.mkfifo,
        "types": lambda path: path.write_text(json.dumps(wrong_types)),
    }
    files = ["summary.json", "config.json", "metrics.jsonl", ".lock", "logs/invocation.json"]
    for name, spoil in damage.items():
        shutil.copytree(runs / "late", tmp_path / name, symlinks=True)
        for file in [*files, "trial.json", "checkpoints/last/manifest.json"]:
            (tmp_path / name / file).unlink(missing_ok=True)
            spoil(tmp_path / name / file)
        assert "unknown" in dshost("status", tmp_path / name).stdout
        dshost("compare", runs / "a", tmp_path / name)
    (tmp_path / "sound").symlink_to(runs / "a")
    (tmp_path / "circle").symlink_to(tmp_path)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/config.json").write_text('{"model_type": "llama"}')

    states = {run["path"]: run["state"] for run in report("runs", cwd=tmp_path)}
    assert states == {f"./{name}": "unknown" for name in damage} | {"./sound": "finished"}
    assert len(dshost("runs", tmp_path, "--sort=val/loss").stdout.splitlines()) == 7


def test_compare_gives_the_settings_that_differ_and_the_step_at_which_runs_part(runs):
    found = report("compare", runs / "a", runs / "late", runs / "sparse")
    assert found["settings"] == {"optim.lr": [0.01, 0.002, 0.01], "log-every": [1, 1, 3]}
    late, sparse = found["partings"]
    assert (late["step"], late["last_equal_step"], late["same_weights"]) == (7, 6, False)
    assert late["metrics"] == {"lr": [0.01, 0.002]}
    # Its training losses are means over other steps, which is no difference between the runs.
    assert (sparse["step"], sparse["last_equal_step"], sparse["same_weights"]) == (None, 12, True)
    assert found["runs"][1]["metrics"] == Run(runs / "late").summary["metrics"]

    text = dshost("compare", "a", "late", cwd=runs).stdout
    assert ["optim.lr", "0.01", "0.002"] in map(str.split, text.splitlines())
    assert "a and late first differ at step 7; they were equal at step 6." in text


def test_the_last_bit_parts_two_runs_and_nan_on_both_sides_does_not(runs, tmp_path):
    for name, loss in ("a", 0.1), ("b", 0.1 + 2**-56):
        shutil.copytree(runs / "a", tmp_path / name, symlinks=True)
        config = Run(tmp_path / name).config | {"model.hub-token": f"hunter2{name}"}
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        with (tmp_path / name / "metrics.jsonl").open("a") as history:
            print(json.dumps({"step": 13, "epoch": 2, "train/loss": None, name: 1}), file=history)
            print(json.dumps({"step": 14, "epoch": 2, "train/loss": loss}), file=history)
    text = dshost("compare", "a", "b", cwd=tmp_path).stdout
    assert "first differ at step 14; they were equal at step 13" in text
    assert "0.1 and 0.10000000000000002" in text
    assert "model.hub-token" in text
    assert "hunter2" not in text


def test_a_search_shows_its_trials_with_the_best_first(tmp_path):
    gate, directory = Gate(tmp_path, 15), tmp_path / "search"
    with searching(
        directory, RATES, ["--trials=3", "--no-test"], [*TOY, *gate.arguments]
    ) as driver:
        driver.wait_until(lambda: gate.pid(0))
        live = status(directory)
        assert [live["state"], live["trials"][0]["state"]] == ["running", "running"]
        (gate.folder / "open").touch()
        search = driver.finish(0)

    found = status(directory)
    assert (found["state"], found["metric"], len(found["trials"])) == ("finished", "val/loss", 3)
    assert found["trials"][0]["trial"]["params"]["optim.lr"] == search.best["optim.lr"]
    table = dshost("runs", directory).stdout
    assert table.split()[:6] == ["run", "state", "step", "score", "optim.lr", "changed"]
    assert table.splitlines()[1].startswith(found["trials"][0]["path"])
    assert table.count("pruned") == search.states.count("pruned")

    (directory / "summary.json").unlink()
    assert "run its dshost-tune command again" in dshost("status", directory).stdout
