"""Whole searches on Optuna: what they find, what they keep, and how they meet failure."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess

import optuna
import pytest

from harness import environment, fit, wait_until
from searches import PATIENCE, RATES, TOY, Gate, Search, search, searching, tune_line

# In the order in which a grid of four runs them. The second is behind at the second validation.
CURVES = ["5,4,3", "1,6,0", "4,2,2.5", "3,nan,0"]
GRID = ("--sampler", "grid", "--metric", "val/score")
SCRIPTED = (*TOY, "--plugin", "scripted")


def curves(*ordered):
    """A space of four whose grid, with the default seed, runs in this order."""
    return {"scripted.scores": {"choice": [ordered[index] for index in (1, 2, 0, 3)]}}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    directory = tmp_path_factory.mktemp("found") / "my sé?arch #1 %41"
    return search(directory, curves(*CURVES), (*GRID, "--grace", 2, "--keep", 2), SCRIPTED)


def test_asha_prunes_after_the_grace_period_and_nan_ends_only_its_trial(found):
    assert [trial["params"]["scripted.scores"] for trial in found.trials] == CURVES
    assert [(trial["state"], trial["step"], trial["score"]) for trial in found.trials] == [
        ("finished", 30, 3),
        ("pruned", 20, 6),
        ("finished", 30, 2.5),
        ("diverged", 20, None),
    ]
    assert [found.run(number).summary["step"] for number in range(4)] == [30, 20, 30, 20]


def test_best_json_trains_the_best_trial_again(found, tmp_path):
    assert not {"run-dir", "threads", "no-plugin", "tune.save", "ckpt.keep"} & found.best.keys()
    threads = found.run(2).config["threads"]
    again = fit(tmp_path, "--config", found.directory / "best.json", "--threads", threads)
    assert again.series("val/score") == [4, 2, 2.5]
    assert again.weights_hash == found.run(2).weights_hash


def test_only_the_best_trial_is_tested(found):
    (file,) = found.directory.glob("trials/*/test/summary.json")
    tested = json.loads(file.read_text())
    assert file.parents[1] == found.run(2).directory
    assert tested["weights_hash"] == found.run(2).weights_hash
    assert f"test/loss {tested['metrics']['test/loss']:.4g}" in found.stderr


def test_only_the_best_trials_keep_their_checkpoints(found):
    assert [found.run(number).checkpoints for number in range(4)] == [[30], [], [30], []]
    weights = found.directory.glob("trials/*/model.safetensors")
    assert sorted(file.parent.name for file in weights) == ["0000", "0002"]


def test_optuna_reads_the_study_from_a_directory_with_an_awkward_name(found, tmp_path):
    shutil.copy(found.directory / "optuna.db", tmp_path)
    name = json.loads((found.directory / "search.json").read_text())["name"]
    study = optuna.load_study(study_name=name, storage=f"sqlite:///{tmp_path}/optuna.db")
    assert (study.best_trial.number, study.best_value) == (2, 2.5)
    assert study.trials[1].intermediate_values == {1: 1, 2: 6}
    assert len(list(found.directory.parent.glob("my*"))) == 1


def test_a_log_gets_plain_lines(found):
    assert " trial 1 pruned at step 20  val/score 6\n" in found.stderr
    assert " 4/4 trials: 2 finished, 1 pruned, 1 diverged\n" in found.stderr
    assert not set(found.stderr) & {"\x1b", "\r"}


def test_a_changed_search_is_refused_with_every_change(found):
    space = {"scripted.scores": {"choice": ["1,1,1"]}}
    arguments = (*SCRIPTED, "--optim.lr", 0.5)
    before = found.trials
    refused = search(found.directory, space, (*GRID, "--grace", 1), arguments, status=2)
    for change in ("--grace was 2, is 1", "space's scripted.scores", "optim.lr was 0.01, is 0.5"):
        assert change in refused.stderr
    assert refused.trials == before


def test_maximising_the_best_validation_tests_the_weights_that_scored_it(tmp_path):
    space = {"scripted.scores": {"choice": ["1,9,2", "3,4,5"]}}
    options = (*GRID, "--mode", "max", "--score", "best", "--pruner", "none")
    result = search(tmp_path / "s", space, options, SCRIPTED)
    assert result.best["scripted.scores"] == "1,9,2"
    (file,) = result.directory.glob("trials/*/test/summary.json")
    assert json.loads(file.read_text())["step"] == 20


def test_a_sites_defaults_neither_replace_the_retention_nor_end_the_search(tmp_path):
    site = tmp_path / "site.yaml"
    env = {"DSHOST_SITE_DEFAULTS": str(site)}
    options = ("--pruner", "none", "--no-test", "--trials")
    site.write_text("plugin: [ckpt]\nckpt: {keep: 0, permanent-every: 10}\nmax-time: 0\n")
    search(tmp_path / "s", RATES, (*options, 1), env=env)
    site.write_text("plugin: [tensorboard]\nno-plugin: [ckpt, progress]\nlog-every: 7\n")
    result = search(tmp_path / "s", RATES, (*options, 2), env=env)
    assert result.states == ["finished", "finished"]
    assert [result.run(number).checkpoints for number in range(2)] == [[30], [30]]
    assert result.run(1).config["log-every"] == 7


def test_values_stay_text_on_their_way_to_dshost(tmp_path):
    text = "--max-steps=1 \"a b\" 'c' $(d); é\x1b[2J"
    space = {"scripted.name": {"choice": [text]}}
    result = search(tmp_path / "s", space, ("--sampler", "grid", "--no-test"), SCRIPTED)
    assert result.best["scripted.name"] == text
    assert result.run(0).summary["step"] == 30
    assert "\x1b" not in result.stderr


def test_a_crash_a_refusal_or_a_nan_loss_ends_only_its_trial(tmp_path):
    space = {"host_fault.how": {"choice": ["segfault", "refuse", "talk"]}}
    arguments = (*TOY, "--plugin", "host_fault")
    result = search(tmp_path / "s", space, ("--sampler", "grid", "--no-test"), arguments)
    errors = {trial["params"]["host-fault.how"]: trial["error"] for trial in result.trials}
    assert "SIGSEGV" in errors["segfault"]
    assert "bring a kettle" in errors["refuse"]
    assert result.best["host_fault.how"] == "talk"

    poisoned = (*TOY, "--model.poison", 0, "--max-steps", 40)
    result = search(tmp_path / "p", RATES, ("--trials", 1), poisoned, status=1)
    assert result.states == ["diverged"]
    assert "every trial failed or diverged" in result.stderr


def test_an_error_of_every_trial_ends_the_search_and_frees_its_directory(tmp_path):
    directory = tmp_path / "s"
    refused = search(directory, RATES, ("--trials", 50), (*TOY, "--optim.freeze", "x*"), status=2)
    assert (
        "x*" in refused.stderr.partition("dshost-tune: error: every trial fails in the same way")[2]
    )
    assert len(Search(directory / "set-aside" / "search-1").trials) == 3

    refused = search(directory, RATES, ("--trials", 50, "--metric", "val_loss"), status=2)
    assert "has no metric 'val_loss'; it has val/accuracy, val/loss" in refused.stderr
    assert len(Search(directory / "set-aside" / "search-2").trials) == 1

    no_data = ("fashion_mnist", "--model.data", tmp_path / "nowhere")
    failed = search(directory, RATES, ("--trials", 50), no_data, status=1)
    assert "nowhere" in failed.stderr.partition("every trial fails in the same way")[2]


def test_a_trial_killed_from_outside_goes_on_from_its_checkpoint(tmp_path):
    gate = Gate(tmp_path, step=25)
    arguments = (*TOY, *gate.arguments)
    with searching(tmp_path / "s", RATES, ("--trials", 1, "--no-test"), arguments) as driver:
        driver.wait_until(lambda: gate.pid(0))
        os.kill(gate.pid(0), signal.SIGKILL)
        gate.open()
        result = driver.finish(0)
    assert result.states == ["finished"]
    assert "resuming from" in (result.run(0).directory / "logs" / "rank-0.log").read_text()


def test_no_secret_reaches_a_file_or_a_message(tmp_path):
    url = f"sqlite:///file:{tmp_path}/own.db?uri=true&password=hunter2"
    arguments = (*TOY, "--plugin", "host_fault", "--host_fault.token", "swordfish")
    result = search(tmp_path / "s", RATES, ("--trials", 1, "--storage", url), arguments)
    assert "the token has 9 letters" in (result.run(0).directory / "logs/rank-0.log").read_text()
    assert (tmp_path / "own.db").stat().st_size > 0
    for url in (f"sqlite://me:hunter2@/{tmp_path}/x.db", "postgresql://me:a@hunter2@/x"):
        search(tmp_path / "t", RATES, ("--trials", 1, f"--storage={url}"), status=2)
    assert Search(tmp_path).files_with("hunter2") == []
    assert Search(tmp_path).files_with("swordfish") == []


def test_a_terminal_shows_one_live_table_and_then_the_result(tmp_path):
    def tmux(*words):
        line = ["tmux", "-f", os.devnull, "-S", "tmux", *map(str, words)]
        return subprocess.check_output(line, cwd=tmp_path, env=environment(), text=True)

    def screen():
        return tmux("capture-pane", "-p", "-S", "-")

    gate = Gate(tmp_path, step=15)
    gate.open(0)
    options = ("--trials", 2, "--pruner", "none", "--no-test")
    line = tune_line(tmp_path / "s", RATES, options, (*TOY, *gate.arguments))
    tmux("new-session", "-d", "-x", 30, "-y", 10, f"{shlex.join(line)}; echo ended $?; cat")
    try:
        wait_until(lambda: re.search(r"1  running +\d", screen()), PATIENCE)
        gate.open()
        wait_until(lambda: "ended 0" in screen(), PATIENCE)
        lines = screen().splitlines()
    finally:
        tmux("kill-server")
    assert lines[0].split() == ["trial", "state", "val/loss"]
    assert [line.split()[1] for line in lines[1:3]] == ["finished", "finished"]
    assert lines[3] == "2/2 trials: 2 finished"
