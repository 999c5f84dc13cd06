"""validate, test, predict and --init-from."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness import Run, dshost, fit
from twins import Toy, assert_same_weights, toy_data, weights


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    # A rate this high makes an early checkpoint the best one.
    job = ["toy", "--plugin", "ckpt", "--val-every", 5, "--optim.lr", 0.3, "--max-steps", 40]
    return fit(tmp_path_factory.mktemp("trained"), *job)


def toy_from(path):
    toy = Toy()
    toy.load_state_dict(load_file(path))
    return toy.eval()


def evaluate(command, directory, *arguments, status=0):
    result = dshost(
        command, "toy", "--run-dir", directory, "--threads", 1, *arguments, status=status
    )
    inner = directory / command
    return Run(inner if inner.exists() else directory, result.stderr)


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("samples", [1, 11])
def test_metrics_count_each_sample_once_on_any_ranks(trained, ranks, samples):
    options = ["--devices", ranks, "--batch-size", 3, "--model.val-samples", samples]
    run = evaluate("validate", trained.directory, *options, "--allow-changes")
    toy, keys = toy_from(trained.directory / "model.safetensors"), torch.arange(samples)
    x, y = toy_data(keys, train=False)
    assert run.summary["samples"] == samples
    assert run.summary["metrics"] == pytest.approx(
        {
            "val/loss": toy.loss(keys, train=False).item(),
            "val/accuracy": (toy(x, keys).argmax(1) == y).sum().item() / samples,
        },
        abs=1e-6,
    )


def test_testing_the_best_checkpoint_gives_its_score_and_leaves_the_run_alone(trained):
    before = (trained.summary, trained.rows, trained.config, trained.checkpoints)
    best = min((row for row in trained.rows if "val/loss" in row), key=lambda row: row["val/loss"])
    assert best["step"] != trained.summary["step"]
    run = evaluate("test", trained.directory, "--resume", "best")
    assert run.summary["metrics"]["test/loss"] == best["val/loss"]
    assert [row["step"] for row in run.rows] == [best["step"]]
    assert before == (trained.summary, trained.rows, trained.config, trained.checkpoints)


@pytest.mark.parametrize("options", [[], ["--devices", 3], ["--devices", 2, "--model.stream"]])
def test_predictions_are_in_data_order_each_once(trained, options):
    run = evaluate("predict", trained.directory, "--batch-size", 7, *options, "--allow-changes")
    predictions, keys = load_file(run.directory / "predictions.safetensors"), torch.arange(43)
    assert predictions["key"].tolist() == keys.tolist()
    expected = toy_from(trained.directory / "model.safetensors")(toy_data(keys, False)[0], keys)
    torch.testing.assert_close(predictions["logits"], expected)


def test_evaluating_without_weights_is_refused_unless_asked_for(tmp_path):
    assert "no weights to evaluate" in evaluate("validate", tmp_path, status=2).stderr
    assert evaluate("validate", tmp_path, "--resume", "never").summary["metrics"]["val/loss"] > 1


def test_evaluating_with_other_model_settings_is_refused(trained):
    refused = dshost("test", "toy", "--run-dir", trained.directory, "--model.dropout=0.5", status=2)
    assert "model.dropout: 0 -> 0.5" in refused.stderr


def start_from(directory, source, *options, status=0):
    return fit(
        directory / "run", "toy", "--max-steps", 0, "--init-from", source, *options, status=status
    )


@pytest.mark.parametrize("source", [".", "checkpoints/last", "model.safetensors"])
def test_init_from_takes_the_weights_and_nothing_else(tmp_path, trained, source):
    run = start_from(tmp_path, trained.directory / source, "--devices", 2)
    assert (run.summary["step"], run.weights_hash) == (0, trained.weights_hash)


def test_init_from_converts_types_and_bridges_a_wrappers_prefix(tmp_path, trained):
    halves = {name: tensor.bfloat16() for name, tensor in weights(trained).items()}
    save_file(
        {f"module.{name}": tensor for name, tensor in halves.items()}, tmp_path / "w.safetensors"
    )
    run = start_from(tmp_path, tmp_path / "w.safetensors")
    assert_same_weights(weights(run), {name: tensor.float() for name, tensor in halves.items()}, 0)


def test_init_from_lists_missing_extra_and_misshapen_tensors(tmp_path, trained):
    source = weights(trained) | {"stray": torch.ones(1), "output.bias": torch.ones(7)}
    del source["hidden.bias"]
    save_file(source, tmp_path / "w.safetensors")
    refused = start_from(tmp_path, tmp_path / "w.safetensors", status=2)
    allowed = start_from(tmp_path, tmp_path / "w.safetensors", "--init-partial")
    for run in (refused, allowed):
        assert "missing (1): hidden.bias" in run.stderr
        assert "output.bias is [7] there and [4] here" in run.stderr
        assert "extra (1): stray" in run.stderr
    assert weights(allowed)["input.weight"].equal(source["input.weight"])


def test_evaluation_never_writes_over_files_that_are_not_an_evaluations(tmp_path, trained):
    copy = shutil.copytree(
        trained.directory, tmp_path / "copy", True, shutil.ignore_patterns(".run-id")
    )
    evaluate("test", copy)
    assert (Run(copy).summary, Run(copy).rows) == (trained.summary, trained.rows)

    (tmp_path / "metrics.jsonl").write_text("mine")
    assert "would be overwritten" in evaluate("test", tmp_path, "--resume=never", status=2).stderr
    assert (tmp_path / "metrics.jsonl").read_text() == "mine"


def test_a_runs_config_evaluates_its_own_weights_unless_others_are_named(tmp_path, trained):
    def scored(run, *options, status=0):
        dshost("test", "--config", run / "config.json", *options, status=status)
        return status or Run(run / "test").weights_hash

    job = ["toy", "--init-from", trained.directory, "--limit-val-batches=0", "--plugin=probe"]
    tuned = fit(tmp_path / "tuned", *job)
    assert scored(tuned.directory) == tuned.weights_hash
    assert Run(tuned.directory / "test").summary["samples"] == 43
    other = trained.directory / "model.safetensors"
    assert scored(tuned.directory, "--init-from", other) == trained.weights_hash

    failed = fit(tmp_path / "failed", *job, "--probe.action=throw", "--probe.step=2", status=1)
    scored(failed.directory, status=2)


def test_the_newest_checkpoint_is_evaluated_even_if_it_holds_only_weights(tmp_path):
    job = ["toy", "--plugin=ckpt", "--ckpt.weights-only", "--plugin=probe"]
    fit(tmp_path, *job, "--stop-at-step=5", status=75)
    fit(tmp_path, *job, "--probe.action=throw", "--probe.step=42", status=1)
    assert evaluate("test", tmp_path, "--limit-test-batches=2").summary["step"] == 40
    assert Run(tmp_path / "test").summary["samples"] == 16


def test_a_checkpoint_of_a_newer_format_is_refused_and_a_damaged_one_passed_over(tmp_path):
    fit(tmp_path, "toy", "--plugin=ckpt", "--ckpt.every=2", "--stop-at-step=4", status=75)
    manifest = tmp_path / "checkpoints/step-00000004/manifest.json"
    manifest.write_text('{"format": 2}')
    assert "in format 2" in evaluate("validate", tmp_path, status=1).stderr
    manifest.write_text("{")
    run = evaluate("validate", tmp_path)
    assert "skipping step-00000004" in run.stderr
    assert run.summary["step"] == 2
