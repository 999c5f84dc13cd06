"""--output keeps each sample's outputs, in the data's order, in any of three formats."""

import csv
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from classifiers import PLUGIN
from harness import Run, dshost, fit


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """The command's words for a trained model."""
    return ["toy", "--init-from", fit(tmp_path_factory.mktemp("toy"), "toy").directory]


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("stream", [[], ["--model.stream=true", "--allow-changes"]])
def test_all_formats_hold_the_same_numbers_in_order_on_any_ranks(toy, tmp_path, stream):
    for suffix, ranks in (("safetensors", 1), ("jsonl", 2), ("CSV", 3)):
        line = ["--devices", ranks, "--batch-size", 1, "--threads", 1, "--output", f"a.{suffix}"]
        dshost("predict", *toy, *stream, *line, cwd=tmp_path)
    tensors = load_file(tmp_path / "a.safetensors")
    assert tensors["sample"].tolist() == list(range(43))
    assert tensors["key"].tolist() == sorted(tensors["key"])
    lines, rows = read_lines(tmp_path / "a.jsonl"), read_csv(tmp_path / "a.CSV")
    assert (
        [line["key"] for line in lines] == [int(row["key"]) for row in rows] == list(tensors["key"])
    )
    columns = range(tensors["logits"].shape[1])
    cells = [[row[f"logits.{i}"] for i in columns] for row in rows]
    for logits in ([line["logits"] for line in lines], cells):
        np.testing.assert_array_equal(np.array(logits, dtype=np.float32), tensors["logits"])
    assert not list(tmp_path.rglob("predictions.*"))


def test_test_keeps_its_outputs_beside_its_metrics(toy, tmp_path):
    for command in ("test", "validate"):
        dshost(command, *toy, "--run-dir", command, "--output", f"{command}.jsonl", cwd=tmp_path)
        assert [row["sample"] for row in read_lines(tmp_path / f"{command}.jsonl")] == [*range(43)]
    dshost("test", *toy, "--run-dir", "plain", cwd=tmp_path)
    assert Run(tmp_path / "test").summary["metrics"] == Run(tmp_path / "plain").summary["metrics"]


def test_texts_stay_texts_in_every_format(tmp_path):
    labels = ["=SUM(A1)", 'a,"b"', "007", "é"]
    data = tmp_path / "data.tsv"
    lines = (f"{label}\tword{i}\r\n" for i, label in enumerate(labels))
    data.write_text("\ufeff" + "".join(lines), newline="")
    run = fit(tmp_path / "run", PLUGIN, "--model.data", data)
    for suffix in ("csv", "jsonl", "safetensors"):
        line = ["--config", run.directory / "config.json", "--model.input", data]
        dshost("predict", *line, "--output", tmp_path / f"a.{suffix}")
    assert [row["label"] for row in read_lines(tmp_path / "a.jsonl")] == labels
    guarded = ["'=SUM(A1)", 'a,"b"', "'007", "é"]
    assert [row["label"] for row in read_csv(tmp_path / "a.csv")] == guarded
    tensors = load_file(tmp_path / "a.safetensors")
    assert bytes(tensors["label"]).decode() == "".join(labels)
    assert tensors["label.shapes"].tolist() == [[len(label.encode())] for label in labels]


@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoints/last/optimizer.safetensors"])
def test_a_runs_own_file_is_never_the_output(toy, tmp_path, name):
    refusal = dshost("predict", *toy, "--output", toy[-1] / name, status=2, cwd=tmp_path)
    assert "one of a run's own files" in refusal.stderr


def test_what_is_not_finite_is_null_in_json(tmp_path):
    weights = {"layer.weight": [[0], [0]], "layer.bias": [np.inf, 0.1], "scratch": [0]}
    save_file({k: np.float32(v) for k, v in weights.items()}, tmp_path / "w.safetensors")
    dshost(
        "predict", "stateful", "--init-from", "w.safetensors", "--output", "a.jsonl", cwd=tmp_path
    )
    assert read_lines(tmp_path / "a.jsonl")[0]["y"] == [None, 0.1]


@pytest.mark.parametrize(
    ("command", "output", "message"),
    [
        ("predict", "a.xlsx", "must end in .safetensors, .jsonl or .csv"),
        ("predict", "nowhere/a.csv", "its folder does not exist"),
        ("predict", "input.csv", "it is the file of --model.input"),
        ("predict", "model.safetensors", "it holds a model's weights"),
        ("fit", "a.csv", "--output is for predict, test and validate"),
    ],
)
def test_a_bad_output_is_refused_before_any_work(tmp_path, command, output, message):
    here = tmp_path / "here"
    here.mkdir()
    for name in ("input.csv", "model.safetensors"):
        (here / name).write_text("precious")
    line = [
        PLUGIN,
        "--model.input",
        "input.csv",
        "--resume",
        "never",
        "--run-dir",
        tmp_path / "run",
    ]
    assert message in dshost(command, *line, "--output", output, status=2, cwd=here).stderr
    assert [path.read_text() for path in here.iterdir()] == ["precious"] * 2
