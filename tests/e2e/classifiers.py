"""The classifier of `dshost new`, whose vocabulary is its own state."""

import json
import shutil

from harness import ROOT, TEST_PLUGINS, dshost, fit

TEMPLATE = ROOT / "host/new/templates/classifier"
PLUGIN = TEST_PLUGINS / "my_classifier.so"
VAL = TEMPLATE / "val.tsv"
TEXTS = [line.split("\t")[1] for line in VAL.read_text().splitlines()]
NO_SEARCH_PATH = {"DSHOST_PLUGIN_PATH": ""}


def copy_project(folder):
    """Returns the command's words for a model and data that the test may change or delete."""
    folder.mkdir(exist_ok=True)
    for source in (PLUGIN, TEMPLATE / "train.tsv", VAL):
        shutil.copy(source, folder)
    data = ["--model.data", folder / "train.tsv", "--model.val-data", folder / "val.tsv"]
    return [folder / PLUGIN.name, *data]


def train(folder, *arguments, **options):
    return fit(folder / "run", *copy_project(folder / "project"), *arguments, **options)


def rebuild(plugin):
    """Another build, which shows in what it gives: its output `confidence` has another name."""
    code = plugin.read_bytes()
    assert code.count(b"confidence\0") == 1
    plugin.unlink()
    plugin.write_bytes(code.replace(b"confidence\0", b"CONFIDENCE\0"))


def predict(folder, *arguments, **options):
    """The rows of `predict` on the validation file."""
    output = folder / "answers.jsonl"
    line = ["predict", *arguments, "--model.input", VAL, "--output", output, "--threads", 1]
    dshost(*line, cwd=folder, **options)
    return [json.loads(row) for row in output.read_text().splitlines()]
