"""A run knows which builds of its plugins trained it, and finds them again elsewhere."""

import json
import shutil

import pytest

from classifiers import NO_SEARCH_PATH, PLUGIN, VAL, copy_project, predict, rebuild, train
from harness import TEST_PLUGINS, Run, dshost, fit

BRIEFLY = ["--max-epochs", 2, "--log-every", 3]


def builds(run, kind):
    return [build for build in run.summary["plugins"] if build["kind"] == kind]


def test_a_run_records_each_plugins_name_version_and_hash(tmp_path):
    run = fit(tmp_path, "stateful")
    versions = {build["name"]: build["version"] for build in run.summary["plugins"]}
    own = dshost("--version").stdout.split()[1]
    shipped = ["cpu", "ckpt", "progress", "logger", "single", "adamw", "constant"]
    assert versions == {"stateful": "2.5"} | dict.fromkeys(shipped, own)
    assert len({build["hash"] for build in run.summary["plugins"]}) == len(versions)
    [kept] = tmp_path.glob("run-plugins/*.so")
    assert kept.name == f"stateful-{builds(run, 'model')[0]['hash']}.so"
    assert kept.read_bytes() == (TEST_PLUGINS / "stateful.so").read_bytes()


def test_a_rebuilt_model_is_noticed_and_the_history_says_from_which_step(tmp_path):
    line = [*copy_project(tmp_path / "project"), *BRIEFLY, "--devices", 2]
    fit(tmp_path / "run", *line, "--stop-at-step", 2, status=75)
    assert "warning" not in fit(tmp_path / "run", *line, "--stop-at-step", 4, status=75).stderr
    rebuild(line[0])
    changed = fit(tmp_path / "run", *line, "--stop-at-step", 7, status=75)
    assert "not the builds that trained the run up to step 4" in changed.stderr
    assert "the model 'my_classifier': 0.1 (" in changed.stderr

    run = fit(tmp_path / "run", *line)
    assert "warning" not in run.stderr
    assert [build["from_step"] for build in builds(run, "model")] == [0, 4]
    noted = [row for row in run.rows if "model_changed_at_step" in row]
    assert [(row["step"], row["model_changed_at_step"]) for row in noted] == [(6, 4)]


def test_a_resume_without_a_callback_says_that_its_state_is_left_behind(tmp_path):
    fit(tmp_path, "toy", "--plugin", "my_callback", "--stop-at-step", 2, status=75)
    warned = fit(tmp_path, "toy", "--stop-at-step", 4, status=75).stderr
    assert "state of the plugin 'my_callback', which is not loaded" in warned
    assert "warning" not in fit(tmp_path, "toy").stderr


def test_an_evaluation_notices_it_too(tmp_path):
    run = train(tmp_path, *BRIEFLY)
    line = ["test", "--config", run.directory / "config.json", "--model.input", VAL]
    assert "warning" not in dshost(*line).stderr
    rebuild(tmp_path / "project" / PLUGIN.name)
    assert "not the builds that trained the weights" in dshost(*line).stderr


@pytest.mark.parametrize("by_name", [False, True])
def test_a_copied_run_goes_on_where_its_plugins_are_missing(tmp_path, by_name):
    model, *data = copy_project(tmp_path / "data")
    mine = tmp_path / "mine"
    mine.mkdir()
    shutil.move(model, mine / "model.so")
    shutil.copy(TEST_PLUGINS / "my_callback.so", mine / "callback.so")
    by_path = [mine / "model.so", "--plugin", mine / "callback.so"]
    names = ["my_classifier", "--plugin", "my_callback", "--plugin-dir", mine]
    line = [*(names if by_name else by_path), *data, *BRIEFLY]
    whole = fit(tmp_path / "whole", *line, env=NO_SEARCH_PATH)
    fit(mine / "run", *line, "--stop-at-step", 5, status=75, env=NO_SEARCH_PATH)
    shutil.copytree(mine / "run", tmp_path / "copy", symlinks=True)
    shutil.rmtree(mine)

    resumed = dshost("--config", tmp_path / "copy/config.json", env=NO_SEARCH_PATH)
    assert "warning" not in resumed.stderr
    assert Run(tmp_path / "copy").history() == whole.history()
    moved = shutil.move(tmp_path / "copy", tmp_path / "moved-again")
    assert len(predict(tmp_path, "--config", moved / "config.json", env=NO_SEARCH_PATH)) == 9


@pytest.mark.parametrize("lost", ["*.so", "*"], ids=["its copy", "as of version 1.0"])
def test_without_its_copy_a_plugin_is_found_by_name(tmp_path, lost):
    run = train(tmp_path, *BRIEFLY)
    for path in [tmp_path / "project" / PLUGIN.name, *run.directory.glob(f"run-plugins/{lost}")]:
        path.unlink()
    line = ["test", "--config", run.directory / "config.json", "--model.input", VAL]
    assert f"so {PLUGIN} takes its place" in dshost(*line).stderr
    assert json.loads((run.directory / "test/config.json").read_text())["model"] == "my_classifier"
    assert "project/my_classifier.so" in dshost(*line, env=NO_SEARCH_PATH, status=2).stderr
