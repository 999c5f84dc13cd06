"""What plugins log reaches RUN_DIR/media once, from the right ranks, at the right step."""

import json
import re
import wave

import pytest
from PIL import Image
from safetensors.numpy import load_file

from harness import dshost, fit

BASE = ["toy", "--max-steps", "12", "--val-every", "4", "--plugin", "gallery"]
SAVING = [*BASE, "--plugin", "scripted", "--plugin", "ckpt", "--ckpt.every", "4"]
ODD = '=../a "b",\\c\t%s/é損\x01\n'


def index(directory, name=None):
    """The items without their times, which alone may differ between equal runs."""
    items = map(json.loads, (directory / "media" / "index.jsonl").read_bytes().splitlines())
    return [
        {key: value for key, value in item.items() if key != "time"}
        for item in items
        if name in (None, item["name"])
    ]


def pixels(directory, item):
    with Image.open(directory / "media" / item["file"]) as image:
        assert image.size == (item["width"], item["height"])
        return image.mode, list(image.tobytes())


def samples(directory, item):
    with wave.open(str(directory / "media" / item["file"])) as clip:
        assert (clip.getframerate(), clip.getnchannels()) == (item["sample_rate"], item["channels"])
        return memoryview(clip.readframes(item["frames"])).cast("h").tolist()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("unbroken"), *SAVING, "--gallery.moments=true")


def test_every_kind_is_kept_as_it_was_logged(unbroken):
    folder = unbroken.directory
    items = {item["kind"]: item for item in index(folder) if item["step"] == 2}
    assert items["text"] == {"step": 2, "epoch": 0, "name": "text", "kind": "text", "text": "hello"}
    assert items["scalar"]["value"] == 200
    interleaved = [2 + 8 * channel + pixel for pixel in range(8) for channel in range(3)]
    assert pixels(folder, items["image"]) == ("RGB", interleaved)
    assert samples(folder, items["audio"]) == [0, -32767, 16384, -32767, 32767, 0]
    histogram = items["histogram"]
    assert histogram["edges"] == [i / 32 for i in range(65)]
    assert histogram["counts"] == [2, *[0] * 62, 1]
    assert (histogram["non_finite"], histogram["sum"], histogram["sum_of_squares"]) == (2, 2, 4)


def test_media_is_kept_from_creation_to_the_end_but_not_from_the_sanity_check(unbroken):
    moments = [(item["step"], item["text"]) for item in index(unbroken.directory, "moment")]
    validations = [(step, "validation") for step in (4, 8, 12)]
    assert moments == [(0, "create"), (0, "start"), *validations, (12, "end")]


def test_logging_changes_no_result_and_a_run_without_media_has_no_folder(tmp_path, unbroken):
    plain = fit(tmp_path, "toy", "--max-steps", 12, "--val-every", 4)
    assert plain.weights_hash == unbroken.weights_hash
    assert not (tmp_path / "media").exists()


def test_by_default_only_rank_0_is_heard(tmp_path):
    fit(tmp_path, *BASE, "--devices", 2)
    assert [item["value"] for item in index(tmp_path, "scalar")] == list(range(200, 1201, 200))
    assert not any("rank" in item for item in index(tmp_path))


def test_every_rank_is_heard_across_a_change_in_their_number(tmp_path):
    options = [*BASE, "--gallery.every-rank=true", "--gallery.moments=true"]
    options += ["--global-batch-size", 8]
    fit(tmp_path, *options, "--devices", 2, "--stop-at-step", 6, status=75)
    ends = [item["rank"] for item in index(tmp_path, "moment") if item["text"] == "end"]
    assert ends == [0, 1]
    run = fit(tmp_path, *options, "--devices", 1)
    heard = sorted(
        (item["step"], item["rank"], item["value"]) for item in index(tmp_path, "scalar")
    )
    assert heard == [
        (step, rank, 100 * step + rank)
        for step in range(2, 13, 2)
        for rank in range(2 if step <= 6 else 1)
    ]
    [image] = [item for item in index(tmp_path, "image") if (item["step"], item["rank"]) == (2, 1)]
    assert pixels(tmp_path, image)[1][0] == 3
    assert set(run.series("wants_images")) == {1}


@pytest.mark.parametrize("checks", ["now", "late"])
def test_other_ranks_are_heard_without_a_validation_or_checkpoint(tmp_path, checks):
    options = ["toy", "--devices", 2, "--max-steps", 12, "--limit-val-batches", 0, "--log-every", 2]
    options += ["--plugin", "gallery", "--gallery.every-rank=true", "--gallery.every", 4]
    options += ["--plugin", "scripted", "--scripted.kill-at", 8, "--check-steps", checks]
    fit(tmp_path, *options, status=1)
    assert [item["value"] for item in index(tmp_path, "scalar") if item["rank"] == 1][:1] == [401]


def test_a_kill_repeats_nothing_and_loses_nothing(tmp_path, unbroken):
    fit(tmp_path, *SAVING, "--scripted.kill-at", 11, status=1)
    assert index(tmp_path)[-1]["step"] == 10
    with (tmp_path / "media" / "index.jsonl").open("a") as file:
        file.write('{"step": 12, "epo')
    fit(tmp_path, *SAVING)
    assert index(tmp_path) == [i for i in index(unbroken.directory) if i["name"] != "moment"]


def test_a_validation_that_runs_again_logs_once(tmp_path):
    fit(tmp_path, *SAVING, "--gallery.moments=true", "--scripted.interrupt-at", 8, status=75)
    fit(tmp_path, *SAVING, "--gallery.moments=true")
    steps = [item["step"] for item in index(tmp_path, "moment") if item["text"] == "validation"]
    assert steps == [4, 8, 12]


def test_odd_names_and_text_stay_text_and_name_no_path(tmp_path):
    folder = tmp_path / "run"
    fit(folder, *BASE, "--gallery.name", ODD, "--gallery.text", ODD, "--no-plugin=ckpt")
    items = index(folder)
    assert {item["name"] for item in items} == {ODD} == {i["text"] for i in items if "text" in i}
    files = {item["file"] for item in items if "file" in item}
    assert all(re.fullmatch(r"\w+/[\w-]+\.(png|wav)", file, re.ASCII) for file in files)
    assert {
        path.relative_to(folder / "media").as_posix() for path in tmp_path.rglob("step-*")
    } == files


def test_media_that_nobody_keeps_is_pointed_out_once(tmp_path):
    run = fit(tmp_path, *BASE, "--no-plugin", "logger")
    assert run.stderr.count("or text, that no plugin keeps") == 1
    assert run.summary["metrics"]["wants_images"] == 0


def test_a_folder_that_cannot_be_written_costs_media_but_not_the_run(tmp_path, unbroken):
    (tmp_path / "media").write_text("mine")
    run = fit(tmp_path, *BASE)
    assert run.weights_hash == unbroken.weights_hash
    assert run.stderr.count(f"cannot write {tmp_path}/media: Not a directory") == 1
    assert "30 media items could not be written" in run.stderr
    assert (tmp_path / "media").read_text() == "mine"


def test_tensors_of_any_layout_and_type_are_one_call(tmp_path):
    run = fit(tmp_path, "painter", "--model.show", "tensors")
    items = {item["name"]: item for item in index(tmp_path)}
    levels = [min(255, int((4 * x + y) / 8 * 255 + 0.5)) for y in range(4) for x in range(3)]
    assert pixels(tmp_path, items["transposed"]) == ("L", levels)
    assert pixels(tmp_path, items["mask"]) == ("L", [255, 255, *[0] * 10])
    assert (items["grid"]["width"], items["grid"]["height"]) == (10, 6)
    assert pixels(tmp_path, items["grid"])[1][:10] == [0, 1, 2, 3, 0, 0, 8, 9, 10, 11]
    assert samples(tmp_path, items["half"]) == [0, 8192, 16384, 24575]
    assert items["whole"]["sum"] == sum(range(24))
    assert sum(items["attached"]["counts"]) == 4
    assert run.weights_hash == fit(tmp_path / "plain", "painter").weights_hash


def test_fillers_and_recomputation_log_nothing(tmp_path):
    fit(tmp_path, "painter", "--devices", 2, "--recompute", "--data.shuffle=false")
    trained = sorted((item["step"], item["value"]) for item in index(tmp_path, "train/key"))
    assert trained == [(1, 0), (1, 1), (2, 2), (2, 3), (3, 4)]
    assert sorted(item["value"] for item in index(tmp_path, "val/key")) == [0, 1, 2, 3, 4]
    assert len(index(tmp_path, "inside")) == 10

    dshost("test", "--run-dir", tmp_path, "--threads", 1, "--devices", 2, "painter")
    assert sorted(item["value"] for item in index(tmp_path / "test", "val/key")) == [0, 1, 2, 3, 4]


def test_a_c_callback_logs_whole_weights_from_sharded_ranks(tmp_path):
    fit(tmp_path, "toy", "--plugin", "histograms", "--plugin", "sharded", "--max-steps", 3)
    weights = load_file(tmp_path / "model.safetensors")
    assert {
        i["name"]: (i["edges"][0], i["edges"][-1], sum(i["counts"])) for i in index(tmp_path)
    } == {name: (values.min(), values.max(), values.size) for name, values in weights.items()}


def test_gpt_logs_what_it_writes_without_changing_what_it_learns(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 20)
    model = ["gpt", "--model.data", tmp_path / "text", "--model.layers", 1, "--model.width", 16]
    model += ["--model.context", 32, "--model.dropout", 0.1, "--model.prompt", "the "]
    options = [*model, "--max-steps", 4, "--val-every", 2, "--plugin", "sharded"]
    run = fit(tmp_path / "run", *options, "--model.preview", 8)
    previews = index(run.directory)
    assert [(item["name"], item["step"]) for item in previews] == [("preview", 2), ("preview", 4)]
    assert all(re.fullmatch("the .{2,8}", item["text"], re.DOTALL) for item in previews)
    assert run.history() == fit(tmp_path / "plain", *options).history()

    sampling = ["--model.samples", 20, "--model.new-tokens", 8, "--devices", 2, "--threads", 1]
    dshost("predict", "--run-dir", run.directory, *model, *sampling)
    lines = (run.directory / "predict" / "predictions.jsonl").read_bytes().splitlines()
    assert {item["name"]: item["text"] for item in index(run.directory / "predict")} == {
        f"sample/{key}": json.loads(line)["text"] for key, line in enumerate(lines[:16])
    }


@pytest.mark.parametrize(
    ("show", "words"),
    [
        ("channels-last", r"image 'x': its shape is \[8, 8, 3\].*movedim\(-1, -3\)"),
        ("integers", "image 'x': its type is Long; convert it to uint8"),
        ("undefined", "histogram 'x': it is an undefined tensor"),
        ("huge", r"image 'x': its shape is \[100000, 100000\], but the limit is"),
        ("unnamed", "text: its name has 0 bytes"),
    ],
)
def test_a_bad_tensor_is_refused_whether_or_not_anyone_listens(tmp_path, show, words):
    run = fit(tmp_path, "painter", "--model.show", show, "--no-plugin", "logger", status=1)
    assert re.search("cannot log the " + words, run.stderr)
