"""What gpt makes of a file of token ids, which has no header to say how they were written."""

import numpy as np
import pytest

from harness import fit

TINY = ["gpt", "--model.layers=1", "--model.width=2", "--model.heads=1", "--model.context=8"]
IDS = np.random.default_rng(0).integers(0, 500, 200)


def train(folder, ids, *options, vocabulary=500, status=0):
    folder.mkdir(exist_ok=True)
    ids.tofile(folder / "ids.bin")
    data = ["--model.data", folder / "ids.bin", "--model.vocab", vocabulary]
    options = options or ["--model.format=tokens"]
    return fit(folder / "run", *TINY, *data, *options, "--max-steps=2", status=status)


@pytest.mark.parametrize("vocabulary", [4, 500])
def test_ids_of_any_width_train_to_the_same_weights(tmp_path, vocabulary):
    short, *wide = (
        train(tmp_path / kind, (IDS % vocabulary).astype(kind), vocabulary=vocabulary)
        for kind in ("uint16", "int32", "int64")
    )
    assert "appears to hold" not in short.stderr
    for bits, run in zip((32, 64), wide, strict=True):
        assert run.weights_hash == short.weights_hash
        assert f"appears to hold {bits}-bit tokens" in run.stderr


def test_ids_beyond_16_bits_are_read_whole(tmp_path):
    ids = (IDS + 65_500).astype("uint32")
    assert train(tmp_path / "a", ids, vocabulary=66_000).summary["samples"] == 16
    assert f"the token {ids[0]} at byte 0" in train(tmp_path / "b", ids, status=1).stderr


def test_a_stated_width_is_followed(tmp_path):
    ids, tokens = IDS.astype("int32"), "--model.format=tokens"
    assert "appears" not in train(tmp_path / "a", ids, tokens, "--model.token-bits=32").stderr
    narrow = train(tmp_path / "b", ids, tokens, "--model.token-bits=16")
    assert "appears to hold 32-bit tokens, and is read as 16-bit" in narrow.stderr


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        (np.append(IDS, -100).astype("int32"), "the token -100 at byte 800"),
        (IDS.astype("int64").view("uint8")[:-2], "cut short or does not hold 64-bit"),
        (IDS.astype("float32"), "floating-point"),
        (IDS.astype("float64"), "floating-point"),
        (np.frombuffer(b"464 3290 318\n" * 40, "uint8"), "it holds text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_holds_no_usable_ids_is_refused(tmp_path, ids, cause):
    assert cause in train(tmp_path, ids, vocabulary=65_536, status=1).stderr


def test_token_ids_are_not_taken_for_text_unasked(tmp_path):
    ids = IDS.astype("uint16")
    refused = train(tmp_path / "a", ids, "--model.format=bytes", status=2)
    assert "--model.format tokens" in refused.stderr
    train(tmp_path / "b", ids, "--model.format=bytes", "--model.binary")
