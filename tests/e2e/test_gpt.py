"""The gpt model against transformers' GPT-2, and what it makes of its data files."""

import copy
import gzip
import io
import json
import math
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from harness import fit
from twins import assert_same_weights, train, weights

FORTUNES = Path("/usr/share/games/fortunes/cookie")
CONTEXT = 48
TINY = ["gpt", "--model.layers=2", "--model.width=16", "--model.heads=2", "--model.context=48"]
PLAIN = ["--data.shuffle=false", "--log-every=1", "--model.val-fraction=0"]
PLAIN += ["--sched.name=constant", "--sched.warmup=0"]
TOKENS = ["--model.format=tokens", "--model.vocab=256"]
LINES = ["--model.format=lines"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    shape = {"vocab_size": 256, "n_layer": 2, "n_embd": 16, "n_head": 2, "n_positions": CONTEXT}
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    model = GPT2LMHeadModel(GPT2Config(**shape, **no_dropout, bos_token_id=None, eos_token_id=None))
    # At GPT-2's own small initial weights, attention and GELU barely touch the loss.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    folder = tmp_path_factory.mktemp("gpt2")
    model.save_pretrained(folder / "whole")
    model.save_pretrained(folder / "sharded", max_shard_size="10KB")
    assert len(list((folder / "sharded").glob("*.safetensors"))) > 1
    return model.eval(), folder


@pytest.fixture
def peer(saved):
    return copy.deepcopy(saved[0])


@pytest.fixture
def gpt(saved):
    """The arguments that make dshost's model the same as `peer`."""
    return [*TINY, "--init-from", saved[1] / "whole"]


def written(path, content):
    path.write_bytes(content)
    return path


def windows(tokens, size):
    return [list(tokens[i : i + size + 1]) for i in range(0, len(tokens) - 1, size)]


def loss_of(model, samples):
    """The mean over all targets of one padded batch."""
    inputs = pad_sequence([torch.tensor(sample[:-1]) for sample in samples], True)
    targets = pad_sequence([torch.tensor(sample[1:]) for sample in samples], True, -100)
    return torch.nn.functional.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten())


def fine_tune(model, samples, rate, layer_decay=1):
    """Ten steps of two samples, with the gpt plugin's default optimizer."""
    top = model.config.n_layer + 1

    def group(name, parameter):
        part = name.split(".")
        layer = int(part[2]) + 1 if part[1] == "h" else top if part[1] == "ln_f" else 0
        decay = 0.1 if parameter.dim() > 1 else 0
        return {
            "params": parameter,
            "lr": rate * layer_decay ** (top - layer),
            "weight_decay": decay,
        }

    groups = [group(*named) for named in model.named_parameters()]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    batches = [samples[i : i + 2] for i in range(0, 20, 2)]
    return train(lambda batch: loss_of(model, batch), optimizer, batches, clip=1)[0]


def validated(directory, *arguments):
    return fit(directory, "validate", *arguments).summary["metrics"]["val/loss"]


def texts(directory, *arguments):
    fit(directory, "predict", *arguments)
    lines = (directory / "predictions.jsonl").read_bytes().splitlines()
    return [json.loads(line)["text"] for line in lines]


def generated(directory, *arguments):
    fit(directory, "predict", *arguments)
    return load_file(directory / "predictions.safetensors")["tokens"]


@pytest.mark.parametrize(("layout", "layer_decay"), [("whole", 1), ("sharded", 0.5)])
def test_fine_tuning_matches_transformers(tmp_path, saved, peer, layout, layer_decay):
    tokens = list(FORTUNES.read_bytes()[:940])  # the last window is short
    data = written(tmp_path / "tokens.bin", np.array(tokens, "<u2").tobytes())
    losses = fine_tune(peer, windows(tokens, CONTEXT), 0.003, layer_decay)
    run = fit(
        tmp_path / "run",
        *(*TINY, *PLAIN, *TOKENS, "--model.data", data, "--init-from", saved[1] / layout),
        *("--batch-size", 2, "--max-steps", 10, "--optim.layer-decay", layer_decay),
    )
    assert run.series("train/loss") == pytest.approx(losses, abs=1e-4)
    scales = {layer_decay**depth for depth in range(peer.config.n_layer + 2)} - {1}
    rates = {name: rate for name, rate in run.rows[0].items() if name.startswith("lr/")}
    assert rates == pytest.approx({f"lr/x{scale}": 0.003 * scale for scale in scales})
    loaded = copy.deepcopy(peer)
    loaded.load_state_dict(weights(run), strict=True)
    probe = torch.tensor([tokens[:CONTEXT]])
    torch.testing.assert_close(loaded(probe).logits, peer(probe).logits, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_fine_tuning_and_generating_with_openais_gpt2_match_transformers(tmp_path):
    from huggingface_hub import hf_hub_download

    name = "openai-community/gpt2"
    peer = GPT2LMHeadModel.from_pretrained(name).eval()
    tokens = AutoTokenizer.from_pretrained(name)(FORTUNES.read_text()[:3000]).input_ids
    data = written(tmp_path / "tokens.bin", np.array(tokens, "<u2").tobytes())
    gpt2 = ["gpt", "--model.layers=12", "--model.width=768", "--model.heads=12"]
    gpt2 += ["--model.context=1024", "--model.format=tokens"]
    gpt2 += ["--init-from", hf_hub_download(name, "model.safetensors")]

    expected = peer.generate(torch.tensor([tokens[:8]]), do_sample=False, max_new_tokens=12)
    greedy = ["--model.temperature=0", "--model.new-tokens=12"]
    prompt = ",".join(map(str, tokens[:8]))
    assert generated(tmp_path / "text", *gpt2, *greedy, "--model.prompt", prompt).equal(expected)

    losses = fine_tune(peer, windows(tokens, 16), 1e-4)
    run = fit(
        tmp_path / "run",
        *(*gpt2, *PLAIN, "--model.data", data, "--model.window", 16),
        *("--batch-size", 2, "--max-steps", 10, "--optim.lr", 1e-4),
    )
    print("largest difference:", np.abs(np.subtract(run.series("train/loss"), losses)).max())
    assert run.series("train/loss") == pytest.approx(losses, abs=1e-3)


@pytest.mark.parametrize(
    "split",
    [
        "--batch-size 4",
        "--batch-size 1 --accumulate 4",
        "--batch-size 3 --global-batch-size 4",
        "--devices 2 --batch-size 2",
        "--devices 2 --batch-size 1 --accumulate 2",
        "--devices 3 --batch-size 1 --global-batch-size 4",
        "--devices 3 --data.frames 96",  # two batches, so one rank has no weight at all
    ],
)
def test_any_split_of_unequal_lines_gives_the_big_batch_update(tmp_path, gpt, peer, split):
    letters = random.Random(0)
    lines = [bytes(letters.choices(b"abcdefgh", k=tokens - 1)) for tokens in (24, 32, 40, 48)]
    data = written(tmp_path / "lines.txt", b"\n".join(lines))
    samples = [list(b"\n" + line + b"\n") for line in lines]
    optimizer = torch.optim.SGD(peer.parameters(), lr=0.05)
    losses, norms = train(lambda batch: loss_of(peer, batch), optimizer, [samples] * 20)
    run = fit(
        tmp_path / "run",
        *(*gpt, *PLAIN, *LINES, *split.split(), "--model.data", data, "--max-steps", 20),
        *("--optim.name=sgd", "--optim.lr=0.05", "--optim.weight-decay=0", "--clip-norm=1e9"),
    )
    assert run.series("grad_norm")[0] == pytest.approx(norms[0], rel=1e-5)
    assert run.series("train/loss") == pytest.approx(losses, abs=1e-5)
    assert_same_weights(weights(run), peer.state_dict())


@pytest.mark.parametrize(
    "content",
    [
        b"one\ntw\xc3\xb6 \n three\n",
        b"\xef\xbb\xbfone\r\n\r\n \t\r\ntw\xc3\xb6 \r\n three",
        b"\n\none\rtw\xc3\xb6 \r three\n\n",
    ],
)
def test_line_endings_marks_and_blank_lines_do_not_change_the_samples(tmp_path, gpt, peer, content):
    expected = loss_of(peer, [list(f"\n{line}\n".encode()) for line in ("one", "twö ", " three")])
    data = written(tmp_path / "lines.txt", content)
    loss = validated(tmp_path / "run", *gpt, *LINES, "--model.val-data", data)
    assert loss == pytest.approx(expected.item(), abs=1e-5)


def test_a_line_longer_than_the_context_goes_on_in_further_samples(tmp_path, gpt, peer):
    text = FORTUNES.read_bytes().replace(b"\n", b" ")
    lines = [text[:size] for size in (CONTEXT - 1, CONTEXT, CONTEXT + 1, 3 * CONTEXT + 5)]
    samples = [window for line in lines for window in windows(b"\n" + line + b"\n", CONTEXT)]
    data = written(tmp_path / "lines.txt", b"\n".join(lines))
    loss = validated(tmp_path / "run", *gpt, *LINES, "--model.val-data", data)
    assert loss == pytest.approx(loss_of(peer, samples).item(), abs=1e-5)


def test_the_end_of_the_file_is_held_out_and_scored_without_dropout(tmp_path, gpt, peer):
    text = FORTUNES.read_bytes()[:390]
    options = ["--model.data", written(tmp_path / "text", text), "--model.window=20"]
    options += ["--model.val-fraction=0.25", "--model.dropout=0.5", "--batch-size=15"]
    run = fit(tmp_path / "run", *gpt, *options, "--max-epochs=1", "--optim.lr=0", "--log-every=1")
    samples = windows(text, 20)
    assert run.summary["samples"] == 15
    assert run.series("val/loss") == pytest.approx([loss_of(peer, samples[15:]).item()], abs=1e-5)
    assert run.series("train/loss")[0] != pytest.approx(
        loss_of(peer, samples[:15]).item(), abs=1e-3
    )


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("options", "content", "cause"),
    [
        ([], b"", "it is empty"),
        ([], b"a", "one token leaves nothing to predict"),
        ([], b"a single window", "too short, with 1 sample(s), to both train and validate"),
        ([], gzip.compress(b"text", mtime=0), "it is compressed"),
        (["--model.vocab=128"], b"caf\xc3\xa9", "the token 195 at byte 3 is outside"),
        (LINES, b"\xef\xbb\xbf\r\n \n", "only blank lines"),
        (LINES, "text\n".encode("utf-16"), "it is UTF-16"),
        (TOKENS, b"\1\0\2\0\3", "its size is odd (5 bytes)"),
        (TOKENS, b"\1\0\xff\0\0\1", "the token 256 at byte 4 is outside the vocabulary of 256"),
        (TOKENS, npy(np.zeros(4, "<u2")), "it is a .npy file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, options, content, cause):
    data = written(tmp_path / "data", content)
    run = fit(tmp_path / "run", *TINY, *options, "--model.data", data, status=1)
    assert f"cannot use {data}: " in run.stderr
    assert cause in run.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("fit gpt", "pass --model.data FILE"),
        ("fit gpt --model.heads=3", "--model.width 128 is not a multiple of --model.heads 3"),
        ("fit gpt --model.window=129", "--model.window 129 is more than --model.context 128"),
        ("predict gpt --model.format=tokens --model.prompt=1,2x", "--model.prompt has '2x'"),
        ("predict gpt --model.format=tokens --model.prompt=50257", "outside the vocabulary"),
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, options, message):
    assert message in fit(tmp_path, *options.split(), "--resume=never", status=2).stderr


def test_initial_weights_are_distributed_as_transformers_draws_them(tmp_path):
    run = fit(tmp_path, "gpt", "--model.data", FORTUNES, "--max-steps=0", "--limit-val-batches=0")
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=256, n_layer=4, n_embd=128, n_head=4, n_positions=128)
    ours = weights(run)
    for name, theirs in GPT2LMHeadModel(config).state_dict().items():
        assert ours[name].mean().item() == pytest.approx(theirs.mean().item(), abs=1e-3), name
        assert ours[name].std().item() == pytest.approx(theirs.std().item(), rel=0.05), name


def test_it_learns_more_of_a_real_text_than_its_letter_frequencies(tmp_path):
    text = FORTUNES.read_bytes()
    entropy = -sum(n / len(text) * math.log(n / len(text)) for n in Counter(text).values())
    small = ["--model.layers=1", "--model.width=64", "--model.context=32", "--batch-size=16"]
    run = fit(tmp_path, "gpt", *small, "--model.data", FORTUNES, "--max-steps", 250)
    assert run.summary["metrics"]["val/loss"] < entropy - 0.5


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32(tmp_path, gpt, peer, precision):
    losses = fine_tune(peer, windows(FORTUNES.read_bytes()[:1000], CONTEXT), 0.003)
    run = fit(
        tmp_path,
        *(*gpt, *PLAIN, "--model.data", FORTUNES, "--batch-size", 2, "--max-steps", 10),
        *("--precision", precision, "--loss-scale", 1024),
    )
    assert run.series("train/loss") == pytest.approx(losses, abs=0.05)
    assert run.series("train/loss") != pytest.approx(losses, abs=1e-5)


def test_greedy_generation_equals_transformers_and_slides_past_the_context(tmp_path, gpt, peer):
    tokens = peer.generate(torch.tensor([[5, 200, 7]]), do_sample=False, max_length=CONTEXT)
    for _ in range(10):
        tokens = torch.cat([tokens, peer(tokens[:, -CONTEXT:]).logits[:, -1:].argmax(2)], 1)
    options = ["--model.prompt=5, 200 7", "--model.temperature=0", "--model.new-tokens=55"]
    assert generated(tmp_path, *gpt, *TOKENS, *options).equal(tokens)


def test_tokens_are_drawn_from_the_tempered_top_k_distribution(tmp_path, gpt, peer):
    options = ["--model.prompt=9", "--model.temperature=0.5", "--model.top-k=5"]
    options += ["--model.new-tokens=1", "--model.samples=4000", "--batch-size=1000"]
    drawn = generated(tmp_path, *gpt, *TOKENS, *options)[:, 1]
    logits, likeliest = peer(torch.tensor([[9]])).logits[0, 0].topk(5)
    counts = drawn.bincount(minlength=256)[likeliest]
    assert counts.sum() == 4000
    torch.testing.assert_close(counts / 4000, (logits / 0.5).softmax(0), rtol=0, atol=0.025)


def test_samples_depend_on_the_seed_but_not_on_ranks_or_batch_size(tmp_path, gpt):
    options = [*gpt, "--model.samples=7", "--model.new-tokens=20"]
    alone = texts(tmp_path / "alone", *options)
    assert len(set(alone)) == 7
    assert texts(tmp_path / "split", *options, "--devices=3", "--batch-size=2") == alone
    assert set(texts(tmp_path / "other", *options, "--seed=1")).isdisjoint(alone)


@pytest.mark.parametrize("as_lines", [False, True])
def test_text_is_the_prompt_and_its_bytes_up_to_any_end_of_line(tmp_path, gpt, as_lines):
    options = [*gpt, "--model.samples=100", "--model.new-tokens=40", "--model.temperature=5"]
    prompt = 'é, "x"'
    ids = (b"\n" if as_lines else b"") + prompt.encode()
    rows = generated(tmp_path / "ids", *options, *TOKENS, "--model.prompt", str(list(ids))[1:-1])
    added = [bytes(row[len(ids) :]) for row in rows.tolist()]
    assert {0, 10} <= set(b"".join(added))
    if as_lines:
        added = [row.split(b"\n")[0] for row in added]
    expected = [prompt + row.decode(errors="replace").replace("\0", "\ufffd") for row in added]
    options += [*(LINES if as_lines else []), "--model.prompt", prompt]
    assert texts(tmp_path / "text", *options) == expected
