"""`dshost pack` writes a folder that stands alone, and that takes a model's place."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from classifiers import NO_SEARCH_PATH, PLUGIN, TEMPLATE, VAL, predict, rebuild, train
from harness import PLUGINS, Run, dshost, fit


def pack(source, folder, *arguments):
    dshost("pack", source, "-o", folder, *arguments, env=NO_SEARCH_PATH)
    return json.loads((folder / "pack.json").read_text())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """By the highest loss, its best checkpoint is not its last."""
    watched = ["--monitor", "val/loss", "--monitor-mode", "max"]
    line = ["--max-epochs", 3, "--model.width", 8, "--devices", 2, "--plugin", "zero2", *watched]
    return train(tmp_path_factory.mktemp("packed"), *line)


@pytest.fixture
def packed(run, tmp_path):
    pack(run.directory, tmp_path / "packed")
    return tmp_path / "packed"


def test_it_gives_the_runs_numbers_once_the_run_and_the_data_are_gone(tmp_path):
    run = train(tmp_path, "--max-epochs", 2, "--model.width", 8)
    expected = predict(tmp_path, "--config", run.directory / "config.json", "--resume", "best")
    description = pack(run.directory, tmp_path / "packed")
    for folder in ("run", "project"):
        shutil.rmtree(tmp_path / folder)
    (tmp_path / "packed").rename(tmp_path / "moved $HOME é")
    assert predict(tmp_path, "moved $HOME é", env=NO_SEARCH_PATH) == expected
    dshost("test", "moved $HOME é/", "--model.input", VAL, "--run-dir", "out", cwd=tmp_path)
    tested = Run(tmp_path / "out").summary
    assert tested["metrics"]["test/loss"] == description["metrics"]["val/loss"]
    assert tested["step"] == description["step"] == 18


def test_it_takes_the_best_weights_or_those_of_resume(run, tmp_path):
    best, last = (
        pack(run.directory, tmp_path / "a"),
        pack(run.directory, tmp_path / "b", "--resume", "last"),
    )
    losses = run.series("val/loss")
    assert (best["step"], best["metrics"]["val/loss"]) == (5, losses[0])
    assert (last["step"], last["metrics"]["val/loss"]) == (15, losses[-1])
    assert pack(run.directory / "checkpoints/last", tmp_path / "c") == last
    final = load_file(run.directory / "model.safetensors")
    np.testing.assert_equal(load_file(tmp_path / "b/model.safetensors"), final)
    assert best["origin"]["run"] == str(run.directory)
    assert best["origin"]["weights"] == "checkpoints/step-00000005"
    assert (best["model"]["name"], best["model"]["version"]) == ("my_classifier", "0.1")
    assert best["settings"]["model.width"] == 8


def test_a_run_without_checkpoints_gives_its_final_weights(tmp_path):
    run = fit(tmp_path / "run", "stateful", "--model.first-mean", 3, "--no-plugin", "ckpt")
    assert pack(run.directory, tmp_path / "packed")["origin"]["weights"] == "model.safetensors"
    dshost("predict", tmp_path / "packed", "--run-dir", tmp_path / "out")
    outputs = load_file(tmp_path / "out/predictions.safetensors")
    assert (outputs["mean"][0], outputs["step"][0]) == (3, 6)


def test_it_is_trained_further_on_other_data(packed, tmp_path):
    line = [packed, "--model.data", VAL, "--max-steps", 4]
    whole = fit(tmp_path / "whole", *line, env=NO_SEARCH_PATH)
    assert (whole.config["model.width"], whole.config["model.val-data"]) == (8, None)
    fit(tmp_path / "broken", *line, "--stop-at-step", 2, status=75)
    assert fit(tmp_path / "broken", *line).weights_hash == whole.weights_hash
    before, after = (load_file(each / "model.safetensors") for each in (packed, whole.directory))
    assert bytes(after["dshost.state/words"]) == bytes(before["dshost.state/words"])
    assert not np.array_equal(after["output.weight"], before["output.weight"])


def test_neither_a_config_file_nor_a_run_directory_displaces_its_weights(run, packed, tmp_path):
    loss = json.loads((packed / "pack.json").read_text())["metrics"]["val/loss"]
    config = ["--config", run.directory / "config.json"]
    still = fit(tmp_path / "still", packed, *config, "--optim.lr", 0, "--max-epochs", 1)
    assert still.series("val/loss") == [pytest.approx(loss)]
    tuned = fit(tmp_path / "tuned", packed, "--max-epochs", 1)
    dshost("validate", packed, "--run-dir", tuned.directory)
    assert Run(tuned.directory / "validate").summary["metrics"]["val/loss"] == pytest.approx(loss)
    refusal = dshost(packed, "--init-from", run.directory, status=2, cwd=tmp_path).stderr
    assert "brings its own weights; leave out --init-from" in refusal


def test_a_data_plugin_of_ones_own_is_packed_or_found_by_name(tmp_path):
    (tmp_path / "mine").mkdir()
    plugin = shutil.copy(PLUGINS / "tensors.so", tmp_path / "mine")
    rows = {"x": np.eye(8, dtype=np.float32), "y": np.arange(8, dtype=np.float32)}
    save_file(rows, tmp_path / "train.safetensors")
    line = ["regression", "--model.inputs", 8, "--plugin", plugin, "--tensors.dir", tmp_path]
    run = fit(tmp_path / "run", *line)
    shutil.rmtree(tmp_path / "mine")
    assert pack(run.directory, tmp_path / "a")["data_plugin"]["file"] == "tensors.so"
    next(run.directory.glob("run-plugins/tensors-*.so")).unlink()
    assert pack(run.directory, tmp_path / "b")["data_plugin"]["name"] == "tensors"


def test_it_holds_the_build_that_trained_it_unless_another_is_named(tmp_path):
    run = train(tmp_path, "--max-steps", 1)
    rebuild(rebuilt := tmp_path / "project" / PLUGIN.name)
    pack(run.directory, tmp_path / "a")
    assert (tmp_path / "a" / PLUGIN.name).read_bytes() == PLUGIN.read_bytes()
    pack(tmp_path / "a", tmp_path / "b", "--model", rebuilt)
    [before, *_], [after, *_] = (predict(tmp_path, tmp_path / name) for name in "ab")
    assert after["CONFIDENCE"] == before["confidence"]


def test_a_file_that_the_model_needs_goes_along(tmp_path):
    (tmp_path / "table.txt").write_text("needed")
    run = fit(tmp_path / "run", "stateful", "--model.table", tmp_path / "table.txt")
    pack(run.directory, tmp_path / "a")
    (tmp_path / "table.txt").unlink()
    pack(tmp_path / "a", tmp_path / "b")
    config = json.loads(dshost("predict", tmp_path / "b", "--print-config").stdout)
    assert config["model.table"] == str(tmp_path / "b/model.table/table.txt")
    assert (tmp_path / "b/model.table/table.txt").read_text() == "needed"


def test_a_model_on_the_tensors_plugin_reads_other_data(tmp_path):
    data = {"x": np.eye(8, dtype=np.float32), "y": np.arange(8, dtype=np.float32)}
    for folder, split in (("a", "train"), ("b", "test")):
        (tmp_path / folder).mkdir()
        save_file(data, tmp_path / folder / f"{split}.safetensors")
    run = fit(tmp_path / "run", "regression", "--model.inputs", 8, "--tensors.dir", tmp_path / "a")
    pack(run.directory, tmp_path / "packed")
    for line in ([tmp_path / "packed"], ["--config", run.directory / "config.json"]):
        dshost("predict", *line, "--tensors.dir", "b", "--output", "y.csv", cwd=tmp_path)
    [earlier] = run.directory.glob("predict/set-aside/output-1/y.csv")
    assert earlier.read_text() == (tmp_path / "y.csv").read_text()


def flip_last_bit(path):
    contents = path.read_bytes()
    path.write_bytes(contents[:-1] + bytes([contents[-1] ^ 1]))


def edit(key, value):
    def change(path):
        path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))

    return change


@pytest.mark.parametrize(
    ("name", "damage", "status", "message"),
    [
        (
            "model.safetensors",
            flip_last_bit,
            1,
            "model.safetensors is not the file that was packed",
        ),
        (PLUGIN.name, rebuild, 1, "my_classifier.so is not the file that was packed"),
        (PLUGIN.name, lambda path: path.unlink(), 1, "my_classifier.so is missing"),
        ("pack.json", lambda path: path.write_text("{"), 1, "pack.json is damaged"),
        ("pack.json", edit("model", {"file": str(PLUGIN)}), 1, "'model.file' is missing or wrong"),
        ("pack.json", edit("format", 2), 2, "upgrade dshost"),
    ],
)
def test_a_damaged_folder_is_refused(packed, tmp_path, name, damage, status, message):
    damage(packed / name)
    assert message in dshost("predict", packed, status=status, cwd=tmp_path).stderr


def test_other_settings_than_those_it_was_trained_with_are_refused(packed, tmp_path):
    refusal = dshost("test", packed, "--model.width", 9, status=2, cwd=tmp_path)
    assert "model.width: 8 -> 9" in refusal.stderr


def test_a_folder_does_not_pass_for_an_installed_plugin(packed, tmp_path):
    packed.rename(tmp_path / "gpt")
    result = dshost("gpt", "--print-config", cwd=tmp_path)
    assert (json.loads(result.stdout)["model"], "write ./gpt" in result.stderr) == ("gpt", True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "usage: dshost pack RUN -o DIR"),
        (["RUN"], "usage: dshost pack RUN -o DIR"),
        (["RUN", "-o", "taken"], "taken exists already"),
        (["RUN", "-o", "new", "--resume", "step-1"], "there is no checkpoint at"),
        (["RUN", "-o", "new", "--best"], "'--best'"),
        (["RUN", "-o", "new", "--model", "adamw"], "not a model"),
        (["nowhere", "-o", "new"], "nowhere does not exist"),
        (["taken", "-o", "new"], "taken holds no trained weights"),
    ],
)
def test_a_bad_request_writes_nothing(run, tmp_path, words, message):
    shutil.copytree(TEMPLATE, tmp_path / "taken")
    before = sorted(tmp_path.rglob("*"))
    line = [run.directory if word == "RUN" else word for word in words]
    assert message in dshost("pack", *line, status=2, cwd=tmp_path).stderr
    assert sorted(tmp_path.rglob("*")) == before
