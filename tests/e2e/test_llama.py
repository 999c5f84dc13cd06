"""The llama model against transformers and peft: logits, losses, gradients and result folders."""

import json
import math
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from harness import Run, fit
from llamas import (
    ONE_STEP,
    assert_stepped_by_gradient,
    edit_config,
    llama,
    load_model,
    make_data,
    mean_loss,
    random_chats,
    save_model,
)
from tokenizing import CORPUS, TEMPLATES

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "llama2": {"num_key_value_heads": 4, "pad_token_id": 2},
    "llama3": {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}, "head_dim": 16},
    "smollm2": {"tie_word_embeddings": True, "rms_norm_eps": 1e-2, "dtype": torch.bfloat16},
    "biases": {"attention_bias": True, "mlp_bias": True, "shard_size": "20KB"},
    "mistral": {"family": "mistral", "sliding_window": 7},
    "qwen2": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 5}
    | {"max_window_layers": 1, "dtype": torch.float16},
    "qwen3": {"family": "qwen3", "head_dim": 16, "rope_parameters": YARN | {"rope_theta": 1e3}},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    sizes = {"train": 12, "val": 7, "predict": 4}
    splits = {name: random_chats(size, seed=size) for name, size in sizes.items()}
    return make_data(tmp_path_factory.mktemp("data"), **splits)


def assert_same_logits(directory, model, data, *job):
    fit(directory, "predict", *job, "--model.output=logits", "--batch-size=3")
    expected = [model(torch.tensor([ids])).logits[0, -1] for ids in data.ids("predict")]
    (path,) = directory.rglob("predictions.safetensors")
    torch.testing.assert_close(load_file(path)["logits"], torch.stack(expected), rtol=0, atol=1e-5)


def assert_same_step(run, model, data, stepped):
    loss = mean_loss(model, data.documents())
    loss.backward()
    assert run.series("train/loss") == [pytest.approx(loss.item(), rel=1e-6)]
    assert_stepped_by_gradient(model, stepped)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_and_gradients_are_those_of_transformers(tmp_path, data, name):
    folder = save_model(tmp_path / "model", **FAMILIES[name])
    model = load_model(folder)
    assert_same_logits(tmp_path / "logits", model, data, *llama(folder, data))
    run = fit(tmp_path / "run", *llama(folder, data, *ONE_STEP))
    assert_same_step(run, model, data, load_model(run.directory / "hf"))


@pytest.mark.parametrize(
    "options",
    [
        "--model.pack=false",
        "--model.context=100 --model.attention=masked",
        "--model.context=100 --batch-size=1 --global-batch-size=1000 --devices=2",
        "--model.context=100 --batch-size=1 --global-batch-size=999 --devices=3 --plugin=zero3",
        "--recompute --cpu.kernels=libtorch",
    ],
)
def test_the_step_is_that_of_the_unpacked_documents_however_it_is_split(tmp_path, data, options):
    folder = save_model(tmp_path / "model", **FAMILIES["qwen2"], tie_word_embeddings=True)
    run = fit(tmp_path / "run", *llama(folder, data, *ONE_STEP, *options.split()))
    assert_same_step(run, load_model(folder), data, load_model(run.directory / "hf"))


@pytest.mark.parametrize("scaling", [None, LLAMA3, {"type": "linear", "factor": 2.0}])
def test_a_config_of_transformers_4_is_read_and_both_forms_are_written(tmp_path, data, scaling):
    folder = save_model(tmp_path / "model", head_dim=16)
    edit_config(folder, without=["rope_parameters"], rope_theta=50, rope_scaling=scaling)
    assert_same_logits(tmp_path / "logits", load_model(folder), data, *llama(folder, data))

    result = fit(tmp_path / "run", *llama(folder, data, "--max-steps=0")).directory / "hf"
    written = json.loads((result / "config.json").read_text())
    assert written["rope_theta"] == written["rope_parameters"]["rope_theta"] == 50
    ids = torch.tensor(data.ids()[:1])
    assert load_model(result)(ids).logits.equal(load_model(folder)(ids).logits)


@pytest.mark.parametrize("more", [{"rope_scaling": {}}, {"original_max_position_embeddings": 16}])
def test_rotary_settings_in_two_places_rank_as_in_transformers(tmp_path, data, more):
    folder = edit_config(save_model(tmp_path / "model", **FAMILIES["qwen3"]), **more)
    assert_same_logits(tmp_path / "logits", load_model(folder), data, *llama(folder, data))


def test_fp16_gives_the_heads_gradient_where_its_sum_over_tokens_would_overflow(tmp_path, data):
    model = load_model(save_model(tmp_path / "model"))
    model.model.norm.weight.detach().mul_(8000)
    model.lm_head.weight.detach().div_(100)
    model.save_pretrained(tmp_path / "model")
    job = llama(tmp_path / "model", data, *ONE_STEP, "--precision=fp16", "--loss-scale=1")
    run = fit(tmp_path / "run", *job, "--optim.lr=1e-6", "--limit-val-batches=0")
    mean_loss(model, data.documents()).backward()
    head = model.lm_head.weight
    assert head.grad.abs().max() * data.description["splits"]["train"]["trained_tokens"] > 65504
    gradient = (head - load_model(run.directory / "hf").lm_head.weight) / 1e-6
    assert (gradient - head.grad).norm() < 0.1 * head.grad.norm()


def test_tables_that_differ_stay_apart_though_the_config_ties_them(tmp_path, data):
    folder = edit_config(save_model(tmp_path / "model"), tie_word_embeddings=True)
    run = fit(tmp_path / "run", *llama(folder, data, *ONE_STEP))
    assert "they are kept apart" in run.stderr
    assert_same_step(run, load_model(folder), data, load_model(run.directory / "hf"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("smollm2", ""),
        ("qwen2", "--model.lora-targets=q_proj,down_proj --model.lora-alpha=5"),
        ("smollm2", "--plugin=zero3 --devices=2 --model.context=100"),
        ("qwen3", ""),
    ],
)
def test_lora_has_pefts_logits_and_gradients(tmp_path, data, name, options):
    folder = save_model(tmp_path / "model", **FAMILIES[name])
    job = llama(folder, data, "--model.lora-rank=3", *options.split())
    # Half of an adapter starts as zeros, which would hide the other half's gradient.
    start = fit(tmp_path / "start", *job, "--max-steps=3", "--optim.lr=0.05").directory
    model = PeftModel.from_pretrained(load_model(folder), start / "hf", is_trainable=True)
    assert_same_logits(start, model, data, *job)

    run = fit(tmp_path / "run", *job, *ONE_STEP, "--init-from", start / "model.safetensors")
    stepped = PeftModel.from_pretrained(load_model(folder), run.directory / "hf")
    assert_same_step(run, model, data, stepped)


@pytest.mark.parametrize("name", ["qwen2", "biases"])
def test_a_merged_adapter_is_pefts_though_the_run_rounded_the_base(tmp_path, data, name):
    folder = save_model(tmp_path / "model", **FAMILIES[name])
    job = llama(folder, data, "--model.lora-rank=3", "--max-steps=3", "--optim.lr=0.05")
    job += ["--precision=bf16"]
    run = fit(tmp_path / "run", *job).directory
    merging = ["--model.merge", "--model.export", tmp_path / "merged"]
    fit(run, "validate", "--config", run / "config.json", *merging)
    adapted = AutoPeftModelForCausalLM.from_pretrained(run / "hf", dtype=torch.float32)
    expected = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(load_model(tmp_path / "merged").state_dict(), expected)


def test_the_result_has_the_reported_loss_and_gives_the_same_answers(tmp_path, data):
    job = llama(save_model(tmp_path / "model", **FAMILIES["mistral"]), data, "--model.new-tokens=9")
    run = fit(tmp_path / "run", *job, "--max-epochs=12", "--optim.lr=0.02", "--devices=2")
    result = run.directory / "hf"
    model = load_model(result)
    loss = mean_loss(model, data.documents("val")).item()
    assert run.series("val/loss")[-1] == pytest.approx(loss, rel=1e-6)
    assert run.series("val/perplexity")[-1] == pytest.approx(math.exp(loss), rel=1e-5)
    media = (run.directory / "media/index.jsonl").read_bytes().splitlines()
    samples = [json.loads(line)["text"] for line in media]
    assert len(samples) >= 12
    assert all("<|im_start|>assistant\n" in sample for sample in samples)

    tokenizer = AutoTokenizer.from_pretrained(result)
    assert tokenizer.chat_template == TEMPLATES["marked"]
    stops = GenerationConfig.from_pretrained(result).eos_token_id
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in stops
    expected = []
    for ids in data.ids("predict"):
        answer = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=9)[0]
        expected.append(
            tokenizer.decode([t for t in answer[len(ids) :].tolist() if t not in stops])
        )
    other = ["llama", "--model.data", shutil.copytree(data.folder, tmp_path / "other")]
    fit(run.directory, "predict", *other, "--batch-size=3", "--model.new-tokens=9")
    lines = (run.directory / "predict/predictions.jsonl").read_bytes().splitlines()
    assert [json.loads(line)["text"] for line in lines] == expected


def test_the_result_can_be_written_in_bf16(tmp_path, data):
    folder = save_model(tmp_path / "model")
    run = fit(tmp_path / "run", *llama(folder, data, "--max-steps=1", "--model.save-as=bf16"))
    exact = load_file(run.directory / "model.safetensors")
    rounded = {name: weight.bfloat16() for name, weight in exact.items()}
    written = load_file(run.directory / "hf/model.safetensors")
    torch.testing.assert_close(written, rounded, rtol=0, atol=0)


def test_a_long_text_is_split_so_that_every_token_is_a_target_once(tmp_path):
    data = make_data(tmp_path, train=[{"text": CORPUS[0] * 3}, {"text": "yes"}])
    folder = save_model(tmp_path / "model")
    run = fit(tmp_path / "run", *llama(folder, data, *ONE_STEP, "--model.context=16"))
    pieces = [text[i : i + 17] for text in data.documents() for i in range(0, len(text) - 1, 16)]
    assert len(pieces) > 4
    loss = mean_loss(load_model(folder), pieces).item()
    assert run.series("train/loss") == [pytest.approx(loss, rel=1e-6)]


def test_a_model_is_validated_without_a_run(tmp_path, data):
    folder = save_model(tmp_path / "model")
    # Older Llama checkpoints hold the rotary frequencies, which transformers ignores.
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(3)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    run = fit(tmp_path / "run", "validate", *llama(folder, data))
    assert "these results are the pretrained model's" in run.stderr
    (history,) = (tmp_path / "run").rglob("metrics.jsonl")
    loss = mean_loss(load_model(folder), data.documents("val")).item()
    assert Run(history.parent).series("val/loss") == [pytest.approx(loss, rel=1e-6)]
