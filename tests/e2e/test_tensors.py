"""The tensors plugin, on files that NumPy and safetensors wrote."""

import numpy as np
import pytest
from numpy.lib import format as npy
from safetensors.numpy import load_file, save_file

from harness import dshost, fit

SAMPLES = 40


def toy_data(samples=SAMPLES, first=0):
    """What the toy model makes up when it has no data plugin."""
    ids = np.arange(first, first + samples)[:, None]
    columns = np.arange(8) + 3
    x = ((ids + 11) * columns * (ids + columns) % 1009 % 17 / 8 - 1).astype("float32")
    return {"x": x, "y": x[:, :4].argmax(1)}


def write_npy(folder, arrays, version=None):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        with (folder / f"{name}.npy").open("wb") as file:
            npy.write_array(file, np.asanyarray(array), version)


def plugin(folder):
    return ["--plugin", "tensors", "--tensors.dir", folder]


def train(folder, *arguments, status=0):
    return fit(folder / "run", *plugin(folder), *arguments, "toy", status=status)


@pytest.fixture(scope="module")
def built_in(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("built-in"), "--model.samples", SAMPLES, "toy")


def test_safetensors_train_and_validate_like_the_models_own_data(tmp_path, built_in):
    save_file(toy_data(), tmp_path / "train.safetensors")
    save_file(toy_data(43, first=100_000), tmp_path / "val.safetensors")
    run = train(tmp_path)
    assert run.weights_hash == built_in.weights_hash
    assert run.series("val/loss") == built_in.series("val/loss") != []


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_npy_version_trains_like_the_models_own_data(tmp_path, built_in, version):
    unused = {code: np.ones((SAMPLES, 2), code) for code in "?bBhHiIlLefd"}
    write_npy(
        tmp_path / "train", toy_data() | {f"t{ord(c)}": a for c, a in unused.items()}, version
    )
    run = train(tmp_path)
    assert run.weights_hash == built_in.weights_hash
    assert run.series("val/loss") == []


@pytest.mark.parametrize(("order", "endian"), [("F", "<"), ("C", ">"), ("F", ">")])
def test_an_array_trains_alike_however_its_bytes_are_arranged(tmp_path, built_in, order, endian):
    arrays = {k: x.astype(x.dtype.newbyteorder(endian), order) for k, x in toy_data().items()}
    write_npy(tmp_path / "train", arrays)
    for name in ("._x.npy", ".DS_Store"):  # as a Mac leaves them
        (tmp_path / "train" / name).write_bytes(bytes(100))
    assert train(tmp_path).weights_hash == built_in.weights_hash


def test_rows_that_are_drawn_at_random_resume_to_the_unbroken_runs_weights(tmp_path):
    draws = np.arange(SAMPLES) % 2 * 1.5
    data = toy_data()
    data["x"][draws == 0] = np.nan  # would fail the run
    save_file(data | {"sampler.draws": draws}, tmp_path / "train.safetensors")
    options = [*plugin(tmp_path), "--plugin", "ckpt", "--sched.name", "constant", "toy"]
    whole = fit(tmp_path / "whole", "--max-epochs", 3, *options)
    assert whole.summary["samples"] == 3 * 30
    fit(tmp_path / "parts", "--max-epochs", 1, *options)
    assert fit(tmp_path / "parts", "--max-epochs", 3, *options).weights_hash == whole.weights_hash


def test_trim_cuts_the_padding_off(tmp_path, built_in):
    data = toy_data()
    data["x"] = np.pad(data["x"], [(0, 0), (0, 5)], constant_values=np.nan)
    write_npy(tmp_path / "train", data | {"lengths": np.full(SAMPLES, 8, "uint8")})
    assert train(tmp_path, "--tensors.trim", "x").weights_hash == built_in.weights_hash


def test_lengths_keep_batches_within_the_frame_budget(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 30, SAMPLES)
    save_file(toy_data() | {"lengths": lengths}, tmp_path / "train.safetensors")
    run = train(tmp_path, "--data.frames", 60, "--max-epochs", 1, "--model.trace=true")
    _, steps, keys = np.loadtxt(run.directory / "keys-0", dtype=int).T
    assert sorted(keys) == list(range(SAMPLES))
    batches = [lengths[keys[steps == step]] for step in set(steps)]
    assert max(len(batch) * batch.max() for batch in batches) <= 60
    assert len({len(batch) for batch in batches}) > 1


def test_predict_falls_back_on_the_test_split(tmp_path):
    save_file(toy_data(), tmp_path / "train.safetensors")
    run = train(tmp_path)
    evaluate = ["--run-dir", run.directory, *plugin(tmp_path), "toy"]
    assert "neither test.safetensors nor" in dshost("test", *evaluate, status=2).stderr
    write_npy(tmp_path / "test", toy_data(11))
    dshost("predict", *evaluate)
    outputs = run.directory / "predict" / "predictions.safetensors"
    assert load_file(outputs)["key"].tolist() == list(range(11))


X = toy_data()["x"]
BAD_ARRAYS = {
    "objects": ("x", X.astype(object), "pickled"),
    "structured": ("x", np.zeros(SAMPLES, [("é", "f4"), ("b", "i2")]), "each field"),
    "text": ("x", X.astype("U4"), "'<U4' is not"),
    "scalar": ("x", np.float32(1), "no samples"),
    "no rows": ("x", X[:0], "no samples"),
    "fewer rows": ("x", X[1:], "first dimension"),
    "real lengths": ("lengths", np.ones(SAMPLES), "one integer per sample"),
    "negative lengths": ("lengths", np.arange(SAMPLES)[::-1] - 1, "sample 39 the length -1"),
}


@pytest.mark.parametrize(("name", "array", "cause"), BAD_ARRAYS.values(), ids=BAD_ARRAYS)
def test_an_unusable_array_is_named_with_the_cause(tmp_path, name, array, cause):
    write_npy(tmp_path / "train", toy_data() | {name: array})
    stderr = train(tmp_path, status=1).stderr
    assert f"train/{name}.npy" in stderr
    assert cause in stderr


@pytest.mark.parametrize("name", ["train.safetensors", "train/x.npy"])
@pytest.mark.parametrize(("kept", "cause"), [(0, "empty"), (20, "truncated"), (-1, "truncated")])
def test_a_file_cut_short_is_named(tmp_path, name, kept, cause):
    path = tmp_path / name
    if path.suffix == ".npy":
        write_npy(path.parent, toy_data())
    else:
        save_file(toy_data(), path)
    path.write_bytes(path.read_bytes()[:kept])
    stderr = train(tmp_path, status=1).stderr.replace(str(path), "FILE")
    assert any("FILE" in line and cause in line for line in stderr.splitlines())


def test_mistakes_in_the_command_are_usage_errors(tmp_path):
    assert "--tensors.dir" in fit(tmp_path / "a", "--plugin", "tensors", "toy", status=2).stderr
    assert "not a folder" in fit(tmp_path / "b", *plugin(tmp_path / "no"), "toy", status=2).stderr
    assert "neither train.safetensors" in train(tmp_path, status=2).stderr
    write_npy(tmp_path / "train", toy_data())
    assert "tensor 'z'" in train(tmp_path, "--tensors.trim", "z", status=2).stderr
    assert "tensor 'lengths'" in train(tmp_path, "--tensors.trim", "x", status=2).stderr
    save_file(toy_data(), tmp_path / "train.safetensors")
    assert "remove one" in train(tmp_path, status=2).stderr


def test_the_folder_defaults_to_the_models_data_option(tmp_path):
    arguments = ["--plugin", "tensors", "--model.data", tmp_path, "fashion_mnist"]
    stderr = fit(tmp_path / "run", *arguments, status=2).stderr
    assert f"{tmp_path} holds neither train.safetensors" in stderr
