"""`dshost ckpt`, on real runs and on checkpoints written from the documented format alone."""

import json
import shutil

import numpy as np
import pytest
import xxhash
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from harness import dshost, fit


def train(directory, *arguments, status=0):
    saving = ["--plugin", "ckpt", "--max-steps", 4, "--ckpt.every", 2, "--ckpt.keep", 5]
    return fit(directory, *saving, "--model.carry=true", *arguments, "toy", status=status)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), "--devices", 2).directory


def write_checkpoint(folder, files, **fields):
    """`files` maps a name to its tensors and metadata."""
    folder.mkdir()
    listed = {}
    for name, (tensors, metadata) in files.items():
        save_file(tensors, folder / name, metadata)
        contents = (folder / name).read_bytes()
        listed[name] = {"size": len(contents), "xxh3": xxhash.xxh3_64_hexdigest(contents)}
    manifest = {"format": 1, "run_id": "a", "step": 1, "epoch": 0, "world_size": 1, "reasons": []}
    manifest |= {"metrics": {}, "settings": {}, "loop": {}, "files": listed} | fields
    rest = json.dumps(manifest)[1:]
    checksum = xxhash.xxh3_64_hexdigest(rest.encode())
    (folder / "manifest.json").write_text(f'{{"checksum": "{checksum}",\n{rest}')
    return folder


def weights_only(folder, tensors, **fields):
    return write_checkpoint(folder, {"model.safetensors": (tensors, None)}, **fields)


def assert_same_tensors(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], strict=True)


def test_python_reads_every_file_and_agrees_with_its_checksum(run):
    folder = run / "checkpoints" / "last"
    text = (folder / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert manifest["checksum"] == xxhash.xxh3_64_hexdigest(text.split(b"\n", 1)[1])
    assert {"model.safetensors", "files/vocabulary.txt"} < manifest["files"].keys()
    for name, entry in manifest["files"].items():
        assert entry["xxh3"] == xxhash.xxh3_64_hexdigest((folder / name).read_bytes())
        if name.endswith(".safetensors"):
            assert load_file(folder / name)
            with safe_open(folder / name, "numpy") as file:
                assert file.metadata()["format"] == "pt"


@pytest.mark.parametrize("path", ["", "checkpoints/last", "checkpoints/step-00000004"])
def test_inspect_takes_a_run_a_link_or_a_checkpoint(run, path):
    report = json.loads(dshost("ckpt", "inspect", "--json", run / path).stdout)
    assert (report["step"], report["world_size"], report["can_resume"]) == (4, 2, True)
    assert report["tensors"]["model"]["input.weight"] == {"dtype": "F32", "shape": [16, 8]}
    lines = [line.split() for line in dshost("ckpt", "inspect", run / path).stdout.splitlines()]
    assert ["step", "4"] in lines
    assert ["input.weight", "F32", "[16,", "8]"] in lines


def test_verify_names_the_damaged_file_and_export_refuses_it(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy", symlinks=True)
    assert dshost("ckpt", "verify", copy).stdout.count("ok ") == 2
    victim = copy / "checkpoints" / "step-00000002" / "optimizer.safetensors"
    contents = bytearray(victim.read_bytes())
    contents[-1] ^= 1
    victim.write_bytes(contents)
    assert f"{victim} is damaged" in dshost("ckpt", "verify", copy, status=1).stdout
    dshost("ckpt", "verify", copy / "checkpoints" / "last")
    dshost("ckpt", "export", victim.parent, tmp_path / "out.safetensors", status=1)
    assert not (tmp_path / "out.safetensors").exists()


def test_diff_finds_a_resumed_run_equal_and_names_what_another_changed(run, tmp_path):
    train(tmp_path / "same", "--devices", 2, "--stop-at-step", 3, status=75)
    same = train(tmp_path / "same", "--devices", 2).directory
    assert dshost("ckpt", "diff", run, same).stdout == "no differences\n"
    other = train(tmp_path / "other", "--devices", 2, "--seed", 5).directory
    report = dshost("ckpt", "diff", run, other, status=1).stdout
    assert "setting seed: 0 -> 5" in report
    assert "tensor model/input.weight: 128 of 128 elements differ" in report


def test_diff_gives_the_largest_difference_in_each_type(tmp_path):
    pairs = {
        "half": ("float16", [1, 2**-24, -2], [1, 0, 0.5]),
        "tiny": ("float16", [2**-24], [0]),
        "long": ("int64", [2**62, 3], [2**62 + 1, 3]),
        "nan": ("float32", [np.nan, 1, 1], [np.nan, np.nan, 5]),
        "large": ("float64", np.zeros(70_000), np.arange(70_000) == 69_999),
        "shape": ("uint8", [1], [1, 2]),
        "same": ("uint8", [1], [1]),
    }
    first = {name: np.array(left, dtype) for name, (dtype, left, _) in pairs.items()}
    second = {name: np.array(right, dtype) for name, (dtype, _, right) in pairs.items()}
    a = weights_only(tmp_path / "a", first | {"gone": np.zeros(1)}, loop={"state": {"cursor": 8}})
    b = weights_only(tmp_path / "b", second, loop={"state": {"cursor": 16}}, step=2)
    assert dshost("ckpt", "diff", a, b, status=1).stdout.splitlines() == [
        "progress cursor: 8 -> 16",
        "progress step: 1 -> 2",
        "tensor model/gone: F64 [1] -> absent",
        "tensor model/shape: U8 [1] -> U8 [2]",
        "tensor model/half: 2 of 3 elements differ, largest difference 2.5",
        "tensor model/large: 1 of 70000 elements differ, largest difference 1",
        "tensor model/long: 1 of 2 elements differ, largest difference 1",
        "tensor model/nan: 2 of 3 elements differ, largest difference nan",
        "tensor model/tiny: 1 of 1 elements differ, largest difference 5.96046e-08",
    ]


def test_export_of_the_last_checkpoint_is_the_final_weights(run, tmp_path):
    dshost("ckpt", "export", run / "checkpoints" / "last", "out.safetensors", cwd=tmp_path)
    exported = load_file(tmp_path / "out.safetensors")
    assert_same_tensors(exported, load_file(run / "model.safetensors"))


def test_export_joins_the_ranks_pieces(tmp_path):
    flat = np.arange(6, dtype="float32")
    files = {
        "model.safetensors": ({"w@0": flat[:4]}, {"whole-shape:w@0": "[2, 3]"}),
        "model.rank-1.safetensors": ({"w@4": flat[4:]}, {"whole-shape:w@4": "[2, 3]"}),
    }
    folder = write_checkpoint(tmp_path / "sharded", files)
    dshost("ckpt", "export", folder, tmp_path / "out.safetensors")
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), {"w": flat.reshape(2, 3)})

    refusal = dshost("ckpt", "export", folder, folder / "model.safetensors", status=2)
    assert "part of a checkpoint" in refusal.stderr
    dshost("ckpt", "verify", folder)


def test_a_newer_format_is_refused_by_name(tmp_path):
    folder = weights_only(tmp_path / "a", {"w": np.zeros(1)}, format=2)
    assert "in format 2" in dshost("ckpt", "inspect", folder, status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs a command"),
        (["mend", "."], "unknown command"),
        (["verify"], "takes one path"),
        (["diff", "."], "takes two paths"),
        (["verify", "--fast", "."], "--fast"),
        (["verify", "."], "holds no checkpoint"),
        (["inspect", "nowhere"], "does not exist"),
        (["export", ".", "out.safetensors"], "holds no checkpoint"),
    ],
)
def test_bad_arguments_are_usage_errors(tmp_path, arguments, message):
    assert message in dshost("ckpt", *arguments, status=2, cwd=tmp_path).stderr
