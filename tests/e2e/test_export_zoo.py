"""timm's ResNet and Hugging Face's GPT-2, exported as they come, against eager PyTorch."""

from itertools import chain, islice, repeat

import pytest
import torch
from safetensors.torch import load_file, save_file

import export_models
from exports import export
from harness import fit

TWENTY = ("--max-steps", 20, "--log-every", 1)


def train_eagerly(model, loaders, optimizer, loss=None, scheduler=None):
    model.train()
    losses = []
    for batch in islice(chain.from_iterable(repeat(loaders["train"])), 20):
        optimizer.zero_grad()
        value = loss(model, batch) if loss else model(**batch).loss
        value.backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        losses.append(value.item())
    return losses


def fit_alike(exported, factory, folder):
    """Every fourth batch is of one sample."""
    peer = getattr(export_models, factory)()
    run = exported.fit(folder, *TWENTY)
    assert run.series("train/loss") == pytest.approx(train_eagerly(**peer), abs=1e-3)
    return run, peer["model"]


@pytest.mark.slow
@pytest.mark.parametrize("factory", ["small_resnet", "resnet18"])
def test_a_resnet_trains_as_in_pytorch_and_loads_back(tmp_path_factory, tmp_path, factory):
    run, peer = fit_alike(export(tmp_path_factory, factory), factory, tmp_path)
    trained = load_file(run.directory / "model.safetensors")
    torch.testing.assert_close(trained, dict(peer.state_dict()), atol=1e-3, rtol=1e-3)
    peer.load_state_dict(trained, strict=True)


@pytest.fixture(scope="module")
def small_gpt2(tmp_path_factory):
    return export(tmp_path_factory, "small_gpt2")


@pytest.fixture(scope="module")
def distilgpt2(tmp_path_factory):
    return export(tmp_path_factory, "distilgpt2")


@pytest.mark.parametrize(
    "factory", ["small_gpt2", pytest.param("distilgpt2", marks=pytest.mark.slow)]
)
def test_gpt2_trains_as_in_transformers_and_loads_back(request, tmp_path, factory):
    run, peer = fit_alike(request.getfixturevalue(factory), factory, tmp_path)
    loaded, report = type(peer).from_pretrained(
        run.directory, config=peer.config, output_loading_info=True
    )
    assert not any(report.values()), report

    lines = getattr(export_models, factory)()["loaders"]["val"].dataset
    with torch.no_grad():
        loss = loaded(**export_models.pad_lines(lines)).loss.item()
    assert run.series("val/loss")[-1] == pytest.approx(loss, abs=1e-4)


def test_a_language_models_loss_is_weighted_by_its_tokens(small_gpt2, tmp_path):
    whole = small_gpt2.fit(tmp_path / "whole", *TWENTY)
    split = small_gpt2.fit(tmp_path / "split", *TWENTY, "--batch-size", 1, "--accumulate", 4)
    assert split.series("train/loss") == pytest.approx(whole.series("train/loss"), abs=1e-4)


def test_two_threads_give_the_same_bits_each_time_and_the_losses_of_one(small_gpt2, tmp_path):
    alone, first, second = (
        small_gpt2.fit(tmp_path / name, "--max-steps", 4, "--log-every", 1, "--threads", threads)
        for name, threads in [("alone", 1), ("first", 2), ("second", 2)]
    )
    assert first.weights_hash == second.weights_hash
    assert first.series("train/loss") == pytest.approx(alone.series("train/loss"), abs=1e-5)


def test_a_sequence_longer_than_the_models_positions_fails_the_run(small_gpt2, tmp_path):
    save_file(
        export_models.pad_lines([torch.ones(17, dtype=torch.long)] * 2),
        tmp_path / "train.safetensors",
    )
    run = fit(tmp_path / "run", "--model.data", tmp_path, small_gpt2.path, status=1)
    assert "out of bounds" in run.stderr
