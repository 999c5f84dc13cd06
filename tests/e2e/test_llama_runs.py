"""Runs of the llama model: resuming, replay, packing, what checkpoints hold, and bad input."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness import Run, dshost, fit
from llamas import edit_config, llama, make_data, random_chats, save_model
from processes import held_at
from tokenizing import sentencepiece_tokenizer

LORA = ["--model.lora-rank=2", "--model.lora-dropout=0.1"]
SHORT = ["--model.context=100", "--max-steps=12", "--val-every=5", "--model.new-tokens=3"]
SHORT += ["--optim.lr=0.01", "--ckpt.keep=0"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("data"), train=random_chats(60, seed=1))


@pytest.fixture
def folder(tmp_path):
    settings = {"tie_word_embeddings": True, "attention_dropout": 0.1}
    return save_model(tmp_path / "model", dtype=torch.bfloat16, **settings)


def outcome(run):
    (weights,) = run.directory.glob("hf/*.safetensors")
    return run.weights_hash, run.history(), weights.read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        ["--precision=bf16"],
        ["--optim.name=muon", "--plugin=zero3", "--devices=2"],
        [*LORA, "--plugin=zero3", "--devices=2", "--recompute"],
        [*LORA, "--precision=fp16"],
        ["--model.scratch", "--devices=2"],
    ],
    ids=["bf16", "muon", "lora-sharded", "lora-fp16", "scratch"],
)
def test_a_stopped_run_resumes_exactly(tmp_path, folder, data, options):
    job = llama(folder, data, *SHORT, *options)
    whole = fit(tmp_path / "whole", *job)
    assert whole.series("val/loss")[-1] < whole.series("val/loss")[0]
    fit(tmp_path / "run", *job, "--stop-at-step=7", status=75)
    assert not (tmp_path / "run/hf").exists()
    assert outcome(fit(tmp_path / "run", *job)) == outcome(whole)


def test_a_packed_lora_needs_neither_its_run_nor_its_base(tmp_path, folder, data):
    run = fit(tmp_path / "run", *llama(folder, data, *SHORT, *LORA))
    loss = run.series("val/loss")[-1]
    dshost("pack", run.directory, "--resume", "last", "-o", tmp_path / "packed")
    for gone in (folder, run.directory):
        shutil.rmtree(gone)
    dshost("validate", tmp_path / "packed", "--threads", 1, "--run-dir", tmp_path / "out")
    assert Run(tmp_path / "out").summary["metrics"]["val/loss"] == loss


@pytest.mark.parametrize("options", [[], [*LORA, "--precision=bf16", "--recording.fused"]])
def test_a_replayed_run_is_the_eager_one(tmp_path, folder, data, options):
    job = llama(folder, data, *SHORT, "--accelerator=recording", "--model.attention=masked")
    job += ["--max-steps=20"]
    eager = fit(tmp_path / "eager", *job, *options, "--replay=off")
    replayed = fit(tmp_path / "replayed", *job, *options, "--replay=on")
    log = (replayed.directory / "logs/rank-0.log").read_text()
    assert sum(map(int, re.findall(r"replayed (\d+) of", log))) >= 10
    assert outcome(replayed) == outcome(eager)


def test_checkpoints_hold_only_the_adapters_and_notice_another_base(tmp_path, folder, data):
    job = llama(folder, data, *SHORT, *LORA)
    run = fit(tmp_path / "run", *job, "--stop-at-step=3", status=75)
    saved = load_file(run.directory / "checkpoints/last/model.safetensors")
    del saved["frozen_weights_hash"]
    assert len(saved) == 2 * 7 * 2
    assert all(".lora_" in name for name in saved)

    weights = load_file(folder / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][3, 3] += 1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    said = f"other frozen weights than those in {folder}"
    for more in ([], ["--allow-changes"]):
        assert said in fit(run.directory, *job, *more, status=2).stderr
    assert said in fit(run.directory, "validate", *job, status=2).stderr


def test_an_adapter_goes_on_beside_its_base_in_other_files_and_on_other_ranks(tmp_path, data):
    job = llama(save_model(tmp_path / "model"), data, *SHORT, *LORA)
    fit(tmp_path / "run", *job, "--stop-at-step=3", status=75)
    (tmp_path / "model/model.safetensors").unlink()
    save_model(tmp_path / "model", shard_size="20KB")
    assert fit(tmp_path / "run", *job, "--devices=3").summary["step"] == 12


def test_a_run_whose_result_could_not_be_written_has_not_finished(tmp_path, folder, data):
    job = llama(folder, data, *SHORT)
    with held_at(3, tmp_path / "run", *job) as release:
        (tmp_path / "run/hf").mkdir()
        (tmp_path / "run/hf/mine").write_text("kept")
        release(status=1)
    assert "which exists" in fit(tmp_path / "run", *job, status=2).stderr
    (tmp_path / "run/hf").rename(tmp_path / "moved")
    assert (tmp_path / "moved/mine").read_text() == "kept"
    assert outcome(fit(tmp_path / "run", *job)) == outcome(fit(tmp_path / "whole", *job))


def test_a_run_that_goes_on_sets_its_result_aside_and_mirrors_the_new_one(tmp_path, folder, data):
    job = llama(folder, data, *SHORT, "--ckpt.mirror", tmp_path / "mirror")
    run = fit(tmp_path / "run", *job, "--max-steps=2")
    (run.directory / "hf/README.md").write_text("mine")
    again = llama(run.directory / "hf", data, "--resume=never")
    assert "own result" in fit(run.directory, *again, status=2).stderr
    fit(run.directory, *job, "--stop-at-step=4", status=75)
    assert not (run.directory / "hf").exists()
    assert (run.directory / "set-aside/hf-1/README.md").read_text() == "mine"
    finished = outcome(fit(run.directory, *job))
    shutil.rmtree(run.directory)
    assert outcome(fit(run.directory, *job)) == finished


def test_a_tiny_file_is_learnt_from_and_can_be_exported(tmp_path, folder):
    data = make_data(tmp_path, train=random_chats(3, seed=3))
    run = fit(tmp_path / "run", *llama(folder, data))
    assert run.summary["step"] == 1
    assert "too few documents" in run.stderr
    name = "model.norm.weight"
    tuned = load_file(run.directory / "hf/model.safetensors")[name]
    assert not tuned.equal(load_file(folder / "model.safetensors")[name].float())
    fit(run.directory, "validate", "llama", "--model.export", tmp_path / "copy")
    assert load_file(tmp_path / "copy/model.safetensors")[name].equal(tuned)


def test_a_run_resumes_with_another_method_of_attention(tmp_path, folder, data):
    job = llama(folder, data, *SHORT)
    fit(tmp_path / "run", *job, "--stop-at-step=3", status=75)
    assert fit(tmp_path / "run", *job, "--model.attention=masked").summary["step"] == 12


def test_packing_leaves_under_two_percent_of_padding(tmp_path, folder):
    data = make_data(tmp_path, train=random_chats(1500, seed=2))
    run = fit(tmp_path / "run", *llama(folder, data, "--max-steps=0", "--model.val-fraction=0"))
    tokens, rows = map(int, re.search(r"train: (\d+) tokens in (\d+) rows", run.stderr).groups())
    assert 0.98 * 256 * rows < tokens <= 256 * rows
    trained = data.description["splits"]["train"]["trained_tokens"]
    assert f"the loss covers {trained}\n" in run.stderr


def test_chats_that_are_cut_or_dropped_are_counted(tmp_path, folder, data):
    job = llama(folder, data, "--max-steps=0", "--model.context=14", "--model.val-fraction=0")
    targets = [[token >= 0 for token in document[1:]] for document in data.documents()]
    dropped = sum(not any(each[:14]) for each in targets)
    cut = sum(any(each[:14]) and any(each[14:]) for each in targets)
    lost = sum(sum(each[14:]) for each in targets)
    assert min(cut, dropped) > 0
    said = f"{cut} chats are cut and {dropped} dropped, which leaves out {lost} trained tokens"
    assert said in fit(tmp_path / "run", *job).stderr


def test_a_folder_without_weights_trains_from_scratch_and_says_so(tmp_path, folder, data):
    told = fit(tmp_path / "told", *llama(folder, data, *SHORT, "--model.scratch"))
    (folder / "model.safetensors").unlink()
    run = fit(tmp_path / "run", *llama(folder, data, *SHORT, "--optim.weight-decay=0.1"))
    assert "has no weights" in run.stderr
    assert run.weights_hash == told.weights_hash


def test_a_config_with_a_byte_order_mark_is_read(tmp_path, folder, data):
    clean = fit(tmp_path / "clean", *llama(folder, data, "--max-steps=1"))
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    run = fit(tmp_path / "run", *llama(folder, data, "--max-steps=1"))
    assert run.weights_hash == clean.weights_hash


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma"}, "the model_type 'gemma' is not implemented"),
        ({"hidden_act": "gelu"}, "'hidden_act': \"gelu\" is not implemented"),
        ({"quantization_config": {"bits": 4}}, "'quantization_config'"),
        ({"rope_scaling": {"type": "dynamic"}}, "the rope_type 'dynamic' is not implemented"),
        ({"rope_parameters": {"full_attention": {}}}, "for each layer type"),
        ({"partial_rotary_factor": 0.5}, "'partial_rotary_factor': 0.5"),
        ({"hidden_size": "24"}, "'hidden_size' cannot be \"24\""),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"num_hidden_layers": 3}, "missing"),
        ({"intermediate_size": 40}, "misshapen"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(tmp_path, folder, data, settings, message):
    job = llama(edit_config(folder, **settings), data)
    assert message in fit(tmp_path / "run", *job, status=2).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model.lora-alpha=8", "need --model.lora-rank"),
        ("--model.lora-rank=2 --model.lora-targets=query", "'query' is none of"),
        ("--model.lora-rank=2 --model.scratch", "LoRA adapts trained weights"),
        ("--model.export=out", "dshost validate"),
        ("--model.attention=flash", "needs a GPU"),
        ("--model.from=HuggingFaceTB/SmolLM2-135M", "hf download"),
        ("--model.data=train.jsonl", "dshost-tokenize"),
    ],
)
def test_a_wrong_option_is_named(tmp_path, folder, data, options, message):
    run = fit(tmp_path / "run", *llama(folder, data, *options.split()), status=2, cwd=tmp_path)
    assert message in run.stderr


def test_weights_in_another_format_are_not_taken_for_none(tmp_path, folder, data):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "has pytorch_model.bin" in fit(tmp_path / "run", *llama(folder, data), status=2).stderr


def test_data_of_another_tokenizer_is_refused(tmp_path, folder, data):
    sentencepiece_tokenizer().save_pretrained(folder)
    assert "another tokenizer" in fit(tmp_path / "run", *llama(folder, data), status=2).stderr


def test_tokens_beyond_the_models_vocabulary_are_refused(tmp_path, data):
    job = llama(save_model(tmp_path / "small", vocab_size=200), data)
    assert "vocab_size is 200" in fit(tmp_path / "run", *job, status=2).stderr


def test_a_truncated_token_file_is_refused(tmp_path, folder, data):
    copy = shutil.copytree(data.folder, tmp_path / "data")
    (copy / "train.tokens").write_bytes((copy / "train.tokens").read_bytes()[:-8])
    run = fit(tmp_path / "run", *llama(folder, data, "--model.data", copy), status=2)
    assert "damaged" in run.stderr
