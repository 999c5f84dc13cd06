"""A model's own state goes wherever its weights go."""

import shutil

import pytest
from safetensors.numpy import load_file, save_file

from classifiers import PLUGIN, TEMPLATE, VAL, predict, train
from harness import Run, dshost, fingerprint, fit


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Its training file is gone."""
    folder = tmp_path_factory.mktemp("trained")
    run = train(folder, "--max-epochs", 3)
    (folder / "project/train.tsv").unlink()
    dshost("ckpt", "export", run.directory / "checkpoints/last", folder / "exported.safetensors")
    return run


@pytest.fixture
def other_data(tmp_path):
    """It would give fewer words, and other numbers to them and to the labels."""
    lines = (TEMPLATE / "train.tsv").read_text().splitlines(keepends=True)
    (tmp_path / "other.tsv").write_text("".join(reversed(lines[:20])))
    return [PLUGIN, "--model.data", tmp_path / "other.tsv", "--model.val-data", VAL]


@pytest.mark.parametrize(
    "source", [".", "model.safetensors", "checkpoints/last", "../exported.safetensors"]
)
def test_init_from_brings_the_vocabulary(tmp_path, trained, other_data, source):
    start = ["--init-from", trained.directory / source, "--optim.lr", 0, "--max-steps", 1]
    run = fit(tmp_path / "run", *other_data, *start)
    assert run.weights_hash == trained.weights_hash
    assert run.series("val/loss") == trained.series("val/loss")[-1:]


def test_further_training_resumes_exactly_without_its_source(tmp_path, trained, other_data):
    source = shutil.copy(trained.directory / "model.safetensors", tmp_path)
    line = [*other_data, "--init-from", source, "--max-epochs", 4, "--devices", 2, "--ckpt.keep", 2]
    whole = fit(tmp_path / "whole", *line)
    fit(tmp_path / "broken", *line, "--stop-at-step", 4, status=75)
    (tmp_path / "model.safetensors").unlink()
    assert fingerprint(fit(tmp_path / "broken", *line)) == fingerprint(whole)
    assert "already finished" in fit(tmp_path / "broken", *line).stderr
    assert "step 12" in dshost("rerun", tmp_path / "broken", 12).stdout.lower()


def test_evaluation_needs_no_training_file(tmp_path, trained):
    config = ["--config", trained.directory / "config.json"]
    dshost("test", *config, "--model.input", VAL)
    metrics = Run(trained.directory / "test").summary["metrics"]
    assert metrics["test/loss"] == trained.series("val/loss")[-1]
    from_a_file = predict(tmp_path, PLUGIN, "--init-from", trained.directory / "model.safetensors")
    assert from_a_file == predict(tmp_path, *config)


def without_state(file):
    tensors = load_file(file)
    save_file({k: v for k, v in tensors.items() if not k.startswith("dshost.state/")}, file)


def test_weights_without_the_state_that_the_model_asks_for_are_refused(tmp_path, trained):
    bare = shutil.copy(trained.directory / "model.safetensors", tmp_path / "bare.safetensors")
    without_state(bare)
    line = [PLUGIN, "--model.data", TEMPLATE / "train.tsv", "--init-from", bare, "--max-steps", 1]
    assert "the model saves with them ('words')" in fit(tmp_path / "a", *line, status=2).stderr
    fit(tmp_path / "b", *line, "--init-fresh-state")


def test_the_state_can_be_left_behind(tmp_path, trained):
    (tmp_path / "new.tsv").write_text("yes\tgood\nno\tbad\n")
    line = [PLUGIN, "--model.data", tmp_path / "new.tsv", "--init-from", trained.directory]
    assert "new.tsv, line" in fit(tmp_path / "a", *line, status=2).stderr
    first = fit(tmp_path / "first", "stateful", "--model.first-mean", 3)
    line = ["--init-from", first.directory, "--model.first-mean", 50, "--init-fresh-state"]
    assert outputs_of(tmp_path / "out", *line)["mean"] == 50


def outputs_of(folder, *arguments):
    dshost("predict", "stateful", *arguments, "--run-dir", folder)
    return {k: v[0] for k, v in load_file(folder / "predictions.safetensors").items()}


def test_a_model_that_only_listens_to_load_gets_its_state_too(tmp_path):
    first = fit(tmp_path / "first", "stateful", "--model.first-mean", 3)
    second = fit(tmp_path / "second", "stateful", "--init-from", first.directory)
    outputs = outputs_of(tmp_path / "out", "--init-from", second.directory)
    assert (outputs["mean"], outputs["batches"]) == (3, 0)


def test_state_for_training_alone_stays_in_the_checkpoints(tmp_path):
    fit(tmp_path / "run", "stateful", "--stop-at-step", 2, status=75)
    run = fit(tmp_path / "run", "stateful")
    last = run.directory / "checkpoints/last"
    assert outputs_of(tmp_path / "out", "--resume", last)["batches"] == 6
    dshost("ckpt", "export", last, tmp_path / "exported.safetensors")
    own = {"dshost.state/mean", "dshost.state/mask/layer.weight"}
    for file in (tmp_path / "exported.safetensors", run.directory / "model.safetensors"):
        assert set(load_file(file)) == {"layer.weight", "layer.bias", "scratch", *own}


def test_diff_says_when_only_other_things_than_the_weights_differ(tmp_path):
    for name, option in {"a": "--seed=0", "b": "--log-every=2", "c": "--seed=1"}.items():
        fit(tmp_path / name, "stateful", option)
    same, other = (dshost("ckpt", "diff", "a", name, status=1, cwd=tmp_path) for name in "bc")
    assert same.stdout.endswith("\nthe weights are equal\n")
    assert "equal" not in other.stdout


@pytest.mark.parametrize("source", [".", "model.safetensors"])
def test_final_weights_of_version_1_0_get_the_state_of_their_checkpoint(tmp_path, source):
    run = fit(tmp_path / "run", "stateful", "--model.first-mean", 3)
    without_state(run.directory / "model.safetensors")
    assert outputs_of(tmp_path / "out", "--init-from", run.directory / source)["mean"] == 3
