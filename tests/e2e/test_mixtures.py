"""Weighted, balanced and mixed training data, named validation sets, and samples that fail."""

import shutil
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import Run, dshost, fingerprint, fit
from test_tensors import toy_data, write_npy

SETS = {"far": toy_data(21, first=500), "near": toy_data(75, first=900)}
BOOKS = range(10)  # the keys of the first source


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two sources, of which one has weights, and two validation and test sets."""
    folder = tmp_path_factory.mktemp("data")
    write_npy(folder / "train" / "books", toy_data(10))
    weights = np.arange(60, dtype="float32") % 3
    save_file(toy_data(60, 10) | {"sampler.weights": weights}, folder / "train/web.safetensors")
    for split in ("val", "test"):
        for name, tensors in SETS.items():
            write_npy(folder / split / name, tensors)
    return folder


def on(data, *options):
    return ["--plugin", "tensors", "--tensors.dir", data, *options, "toy"]


def lines(run, stem):
    return [line.split() for f in run.directory.glob(f"{stem}-*") for line in f.open()]


MIXED = ["--data.mix", "books=1,web=3", "--data.epoch-samples", 80, "--model.trace"]
MIXED += ["--plugin", "ckpt", "--plugin", "probe", "--monitor", "val/far/accuracy"]
MIXED += ["--invariant", "--global-batch-size", 16, "--batch-size", 4, "--max-epochs", 4]
MIXED += ["--recheck", "off"]  # or the trace would list the steps that are run twice


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, data):
    return fit(tmp_path_factory.mktemp("mixed"), *on(data, *MIXED))


def test_sources_and_weights_decide_how_often_each_sample_comes(mixed):
    counts = Counter(int(key) for _, _, key in lines(mixed, "keys"))
    assert [counts[key] for key in BOOKS] == [8] * 10
    assert [counts[10 + row] for row in range(60)] == [0, 4, 8] * 20
    assert "books: 20 from 10 (2 passes)" in mixed.stderr


def test_each_set_has_its_metrics_and_the_plain_ones_are_over_all_samples(mixed):
    row = mixed.rows[-1]
    for metric in ("loss", "accuracy"):
        pooled = (21 * row[f"val/far/{metric}"] + 75 * row[f"val/near/{metric}"]) / 96
        assert row[f"val/{metric}"] == pytest.approx(pooled, rel=1e-12)
    told = {(name, int(key)) for name, key in lines(mixed, "sets")}
    assert told == {("far" if key < 21 else "near", key) for key in range(96)}


def test_a_monitor_follows_one_sets_metric_in_its_usual_direction(mixed):
    assert mixed.config["ckpt.mode"] == "max"
    rows = [row for row in mixed.rows if "val/loss" in row]
    best = max(rows, key=lambda row: row["val/far/accuracy"])
    assert (mixed.directory / "checkpoints/best").resolve().name == f"step-{best['step']:08}"


def test_stops_in_an_epoch_and_in_validation_and_other_ranks_change_nothing(tmp_path, data, mixed):
    fit(tmp_path, *on(data, *MIXED, "--stop-at-step", 3), status=75)
    # The ranks next meet to agree on stopping in the second set.
    stop = ["--probe.action", "term", "--probe.event", "eval-batch", "--probe.step", 10]
    stopped = fit(tmp_path, *on(data, *MIXED, "--devices", 2, *stop), status=75)
    assert (stopped.summary["step"], len(stopped.series("val/far/loss"))) == (10, 1)
    resumed = fit(tmp_path, *on(data, *MIXED))
    assert fingerprint(resumed) == fingerprint(mixed)


def test_a_set_scores_as_it_would_alone_and_predict_keeps_the_order(tmp_path, data, mixed):
    run = shutil.copytree(mixed.directory, tmp_path / "run", symlinks=True)

    def scores(command, folder, *options):
        dshost(command, "--run-dir", run, "--threads", 1, *on(folder, *options))
        return Run(run / command).rows[-1]

    write_npy(tmp_path / "val", SETS["near"])
    alone = scores("validate", tmp_path)["val/loss"]
    assert scores("test", data, "--devices", 2)["test/near/loss"] == pytest.approx(alone, rel=1e-6)
    dshost("predict", "--run-dir", run, *on(data))
    assert load_file(run / "predict/predictions.safetensors")["key"].tolist() == list(range(96))


def test_a_limit_on_validation_holds_for_each_set(tmp_path, data):
    run = fit(tmp_path, *on(data, "--model.trace", "--limit-val-batches", 1, "--max-steps", 1))
    assert {int(key) for _, key in lines(run, "sets")} == {*range(8), *range(21, 29)}


def test_classes_are_balanced_by_a_tensor_of_labels(tmp_path):
    labels = (np.arange(40) < 4).astype("int64")
    write_npy(tmp_path / "train", toy_data() | {"y": labels})
    options = ["--tensors.classes", "y", "--data.balance-classes", 1, "--model.trace"]
    run = fit(tmp_path / "run", *on(tmp_path, *options, "--max-epochs", 1))
    assert Counter(labels[int(key)] for _, _, key in lines(run, "keys")) == {0: 20, 1: 20}


def test_other_weights_are_other_data(tmp_path):
    write_npy(tmp_path / "train", toy_data())
    fit(tmp_path / "run", *on(tmp_path, "--stop-at-step", 2), status=75)
    write_npy(tmp_path / "train", {"sampler.weights": np.arange(40)})
    assert "(its weights): unset -> " in fit(tmp_path / "run", *on(tmp_path), status=2).stderr
    allowed = fit(tmp_path / "run", *on(tmp_path, "--allow-changes"))
    assert "this epoch begins again" in allowed.stderr


def test_bad_weights_and_sources_that_cannot_share_a_batch_are_named(tmp_path):
    write_npy(tmp_path / "train/a", toy_data())
    write_npy(tmp_path / "train/b", toy_data(3) | {"sampler.weights": np.array([1, 1, -1.5])})
    error = fit(tmp_path / "run", *on(tmp_path), status=1).stderr
    assert f"sample 42 ({tmp_path}/train/b, row 2) has the weight -1.5" in error
    write_npy(tmp_path / "train/b", {"x": np.ones((3, 9), "float32")})
    assert "differ in type or shape" in fit(tmp_path / "run", *on(tmp_path), status=1).stderr


RECORDS = ["--plugin", "records", "--max-epochs", 1, "toy"]


def test_every_draw_of_a_sample_has_its_own_seed_on_any_number_of_ranks(tmp_path):
    job = ["--data.mix", "rest=1,tenth=9", "--global-batch-size", 30, *RECORDS]
    one = fit(tmp_path / "one", *job)
    draws = lines(one, "seeds")
    assert sum(int(key) % 10 == 0 for key, _, _ in draws) == 81
    assert len({by_draw for _, by_draw, _ in draws}) == 90
    assert len({by_key for key, _, by_key in draws if key == "0"}) == 3  # one for each step
    assert sorted(lines(fit(tmp_path / "two", "--devices", 2, *job), "seeds")) == sorted(draws)
    assert one.series("val/tenth/loss") != one.series("val/rest/loss")


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_sample_that_cannot_be_loaded_is_named(tmp_path, prefetch):
    run = fit(tmp_path, "--records.broken", 77, "--data.prefetch", prefetch, *RECORDS, status=1)
    assert "sample 77 (records.csv, line 78) of the training data: no label" in run.stderr


def test_a_sample_with_the_weight_zero_is_never_loaded(tmp_path):
    assert fit(tmp_path, "--records.broken", 0, "--records.skip", *RECORDS).summary["samples"] == 89


def test_no_sample_is_blamed_for_a_batch_that_fails_only_as_a_whole(tmp_path):
    error = fit(tmp_path, "--records.most", 1, "--batch-size", 9, *RECORDS, status=1).stderr
    assert "too many\n  The batch held the samples 1, 2, 3, 4, 5, 6, 7, 8 and 9 of the" in error
    assert "validation data 'rest'. Each of them loads on its own." in error


def test_a_batch_on_which_the_step_fails_is_named(tmp_path):
    samples = toy_data()
    samples["y"][5] = 99
    write_npy(tmp_path / "train", samples)
    options = ["--batch-size", 2, "--data.shuffle=false"]
    error = fit(tmp_path / "run", *on(tmp_path, *options), status=1).stderr
    assert f"samples 4 ({tmp_path}/train, row 4) and 5 ({tmp_path}/train, row 5) of the" in error


@pytest.mark.parametrize(("name", "fault"), [("a,b", "no comma"), ("rest", "two sources named")])
def test_a_sources_name_must_be_usable_and_its_own(tmp_path, name, fault):
    assert fault in fit(tmp_path, "--records.name", name, *RECORDS, status=1).stderr
