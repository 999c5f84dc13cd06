"""The guide to fine-tuning on SmolLM2, with the English chats of the ChatterBot corpus."""

import json
import re
from importlib.resources import files

import pytest
import torch
import yaml
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from harness import Run, fit
from llamas import load_model, mean_loss
from manual import follow
from processes import launched, logged_step, run_until
from tokenizing import Data, chat, tokenize, write_lines

pytestmark = pytest.mark.slow


def real_chats():
    english = files("chatterbot_corpus") / "data/english"
    topics = [yaml.safe_load((english / f"{name}.yml").read_text()) for name in ("ai", "emotion")]
    talks = [turns for topic in topics for turns in topic["conversations"]]
    return [{"messages": chat(*map(str, turns))} for turns in talks if len(turns) % 2 == 0]


@pytest.fixture(scope="module")
def base():
    wanted = ["*.json", "model.safetensors"]
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted)


def test_the_guide_gives_a_better_model_that_answers(tmp_path, base):
    (tmp_path / "base").symlink_to(base)
    write_lines(tmp_path / "chats.jsonl", real_chats())
    follow("docs/guides/fine-tune.md", tmp_path)
    assert (tmp_path / "merged/model.safetensors").exists()

    documents = Data(tmp_path / "data").documents()
    count, held = len(documents), len(documents) // 20
    held_out = [x for i, x in enumerate(documents) if (i + 1) * held // count > i * held // count]
    model = load_model(tmp_path / "tuned/hf")
    with torch.no_grad():
        before, after = (mean_loss(each, held_out).item() for each in (load_model(base), model))
    reported = Run(tmp_path / "tuned").series("val/loss")
    print(f"{count} chats; validation loss {before} before, {after} after, reported as {reported}")
    assert reported == [pytest.approx(after, rel=1e-5)]
    assert after < 0.9 * before

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tuned/hf")
    asked = tokenizer.apply_chat_template(
        chat("Who are you?"), add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**asked, max_new_tokens=512)[0, asked.input_ids.shape[1] :]
    predicted = json.loads((tmp_path / "tuned/predict/predictions.jsonl").read_text())["text"]
    print(predicted)
    assert f"{predicted}<|im_end|>" == tokenizer.decode(answer)


def test_the_first_loss_is_that_of_transformers_and_a_killed_run_resumes_exactly(tmp_path, base):
    chats = write_lines(tmp_path / "chats.jsonl", real_chats()[:12])
    data = tokenize(chats, "--tokenizer", base, output=tmp_path / "data")
    job = ["llama", "--model.from", base, "--model.data", data.folder, "--model.val-fraction=0"]
    job += ["--log-every=1", "--threads=2"]
    first = fit(tmp_path / "first", *job, "--max-steps=1", "--no-plugin=ckpt")
    with torch.no_grad():
        expected = mean_loss(load_model(base), data.documents()).item()
    print(f"first loss {first.series('train/loss')}, and in transformers {expected}")
    assert first.series("train/loss") == [pytest.approx(expected, rel=1e-5)]

    job += ["--model.context=192", "--max-epochs=none", "--max-steps=12", "--ckpt.every=4"]
    whole = fit(tmp_path / "whole", *job)
    run = Run(tmp_path / "run")
    with launched("--run-dir", run.directory, *job) as launcher:
        run_until(launcher, lambda: run.checkpoints and logged_step(run.directory) > 4)
    assert logged_step(run.directory) < 12
    resumed = fit(run.directory, *job)
    assert re.search(r"resum\w+ .*step", resumed.stderr)
    assert (resumed.weights_hash, resumed.history()) == (whole.weights_hash, whole.history())
