"""The event files, as TensorBoard's own reader and a real server see them."""

import contextlib
import html
import json
import math
import os
import re
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import api_pb2, metadata

from harness import dshost, fit

PLAIN = ["toy", "--max-steps", "12", "--log-every", "1", "--val-every", "4"]
WATCHED = [*PLAIN, "--plugin", "gallery", "--plugin", "scripted"]
BASE = [*WATCHED, "--plugin", "tensorboard"]
SAVING = [*BASE, "--plugin", "ckpt", "--ckpt.every", "4", "--ckpt.keep", "0"]
ODD_NAME = '=a "b",\\c\t%s/é損\x01'
ODD_TEXT = '=# *a* <img src="x"> &amp; [b](c)\n```\n| é | 損 |\n``\x02``\n  _end_'


def read(folder):
    """Without the reader's own purging, which could hide a step that is there twice."""
    everything = dict.fromkeys(["scalars", "images", "audio", "histograms", "tensors"], 0)
    return EventAccumulator(str(folder), everything, purge_orphaned_data=False).Reload()


def curve(events, tag):
    return [(event.step, event.value) for event in events.Scalars(tag)]


def logged_curve(run, name):
    return [(row["step"], float(np.float32(row[name]))) for row in run.rows if name in row]


def session(events):
    content = events.PluginTagToContent("hparams")
    start = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG])
    settings = {name: value.ListFields()[0][1] for name, value in start.hparams.items()}
    end = content.get(metadata.SESSION_END_INFO_TAG)
    return settings, end and metadata.parse_session_end_info_plugin_data(end).status


class Server:
    def __init__(self, address):
        self.address = address
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(self, route, body=None, **query):
        """None for what the server has yet to load."""
        url = f"{self.address}data/plugin/{route}?{urllib.parse.urlencode(query)}"
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        try:
            with self.opener.open(request, timeout=60) as reply:
                return json.load(reply)
        except urllib.error.HTTPError:
            return None

    def curve(self, run, tag):
        points = self.get("scalars/scalars", run=run, tag=tag) or []
        return [(step, float(np.float32(value))) for _, step, value in points]


def settles(ask, expected):
    deadline = time.monotonic() + 120
    while (answer := ask()) != expected and time.monotonic() < deadline:
        time.sleep(0.2)
    assert answer == expected


@contextlib.contextmanager
def serving(folder, fast):
    options = ["--host", "127.0.0.1", "--port", "0", "--reload_interval", "1", "--load_fast", fast]
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "tensorboard.main", "--logdir", folder, *options],
            stdout=output,
            stderr=output,
            env=os.environ | {"TMPDIR": str(folder)},
            start_new_session=True,
        )
    try:
        settles(lambda: "CTRL+C" in log.read_text() or process.poll() is not None, True)
        [address] = re.findall(r"http://127\.0\.0\.1:\d+/", log.read_text())
        yield Server(address)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("unbroken"), *SAVING, "--seed", 2**53 + 1)


def test_the_reader_returns_every_kind_of_value(unbroken):
    events = read(unbroken.directory / "tensorboard")
    for name in ("train/loss", "val/loss", "lr", "grad_norm", "time/samples_per_second"):
        assert curve(events, name) == logged_curve(unbroken, name) != []
    assert curve(events, "scalar") == [(step, 100 * step) for step in range(2, 13, 2)]
    assert curve(events, "epoch") == [(step, 0) for step in range(1, 13)]

    def kept(name):
        [path] = unbroken.directory.glob(f"media/{name}/step-00000002-*")
        return path.read_bytes()

    image = events.Images("image")[0]
    assert (image.width, image.height, image.encoded_image_string) == (4, 2, kept("image"))
    audio = events.Audio("audio")[0]
    assert (audio.sample_rate, audio.length_frames, audio.content_type) == (8000, 3, "audio/wav")
    assert audio.encoded_audio_string == kept("audio")
    histogram = events.Histograms("histogram")[0].histogram_value
    assert (histogram.min, histogram.max, histogram.num, histogram.sum_squares) == (0, 2, 3, 4)
    assert histogram.bucket_limit == [i / 32 for i in range(1, 65)]
    assert histogram.bucket == [2, *[0] * 62, 1]
    assert events.Tensors("text")[0].tensor_proto.string_val == [b"```\nhello\n```"]


def test_settings_keep_their_types_and_the_outcome_is_recorded(unbroken):
    settings, status = session(read(unbroken.directory / "tensorboard"))
    assert (settings["optim.lr"], settings["model"]) == (0.01, "toy")
    assert settings["data.shuffle"] is True
    assert settings["seed"] == str(2**53 + 1)
    assert settings["plugin"].split() == unbroken.config["plugin"]
    assert "clip-norm" not in settings
    assert status == api_pb2.STATUS_SUCCESS


def test_a_run_that_failed_and_then_finished_shows_its_last_settings_and_outcome(tmp_path):
    options = [*SAVING, "--data.shuffle=false", "--model.poison", 50]
    fit(tmp_path, *options, status=1)
    assert session(read(tmp_path / "tensorboard"))[1] == api_pb2.STATUS_FAILURE
    fit(tmp_path, *options, "--non-finite", "skip", "--allow-changes")
    settings, status = session(read(tmp_path / "tensorboard"))
    assert (settings["non-finite"], status) == ("skip", api_pb2.STATUS_SUCCESS)


def test_values_that_are_not_finite_stay_so(tmp_path):
    fit(tmp_path, *BASE, "--scripted.scores=nan,inf,-inf")
    first, *rest = (value for _, value in curve(read(tmp_path / "tensorboard"), "val/score"))
    assert math.isnan(first)
    assert rest == [math.inf, -math.inf]


def test_a_kill_before_any_checkpoint_starts_the_curve_again(tmp_path):
    for _ in range(2):
        fit(tmp_path, *SAVING, "--scripted.kill-at", 3, status=1)
    assert [step for step, _ in curve(read(tmp_path / "tensorboard"), "lr")] == [1, 2]
    assert not (tmp_path / "set-aside").exists()


def test_a_kill_after_a_checkpoint_leaves_each_step_once(tmp_path):
    fit(tmp_path, *SAVING, "--scripted.kill-at", 11, status=1)
    with max((tmp_path / "tensorboard").iterdir()).open("ab") as file:
        file.write(b"\x40\0\0")
    run = fit(tmp_path, *SAVING)
    events = read(tmp_path / "tensorboard")
    for name in ("train/loss", "val/loss"):
        assert curve(events, name) == logged_curve(run, name)
    assert [image.step for image in events.Images("image")] == [2, 4, 6, 8, 10, 12]
    assert not (tmp_path / "set-aside").exists()


def test_a_checkpoint_made_without_the_plugin_cuts_by_step(tmp_path):
    fit(tmp_path, *BASE, "--stop-at-step", 3, status=75)
    fit(tmp_path, *WATCHED, "--stop-at-step", 6, status=75)
    fit(tmp_path, *BASE, "--scripted.kill-at", 11, status=1)
    fit(tmp_path, *BASE)
    steps = [step for step, _ in curve(read(tmp_path / "tensorboard"), "train/loss")]
    assert steps == [1, 2, 3, *range(7, 13)]


def test_testing_a_run_adds_its_latest_result_beside_the_training(tmp_path):
    run = fit(tmp_path, *BASE)
    for batches in (1, 2):
        options = ["--plugin", "tensorboard", "--limit-test-batches", batches, "--threads", 1]
        dshost("test", "--run-dir", tmp_path, *options, "toy")
    loss = json.loads((tmp_path / "test" / "metrics.jsonl").read_text())["test/loss"]
    assert curve(read(tmp_path / "tensorboard" / "test"), "test/loss") == [(12, np.float32(loss))]
    assert curve(read(tmp_path / "tensorboard"), "train/loss") == logged_curve(run, "train/loss")


def test_a_folder_that_cannot_be_written_does_not_cost_the_run(tmp_path):
    (tmp_path / "tensorboard").write_text("mine")
    run = fit(tmp_path, *SAVING)
    assert run.summary["status"] == "finished"
    assert run.stderr.count(f"cannot write to {tmp_path}/tensorboard") == 1
    assert "events were never written" in run.stderr


@pytest.mark.parametrize("fast", ["true", "false"], ids=["fast-loader", "python-loader"])
def test_a_server_follows_a_run_through_a_kill_and_shows_every_kind(tmp_path, fast):
    name = "run/tensorboard"
    options = [*SAVING, "--devices", 2, "--gallery.every-rank=true"]
    options += ["--gallery.name", ODD_NAME, "--gallery.text", ODD_TEXT]
    options += ["--scripted.name", ODD_NAME, "--scripted.scores", "1,2,3"]
    with serving(tmp_path, fast) as server:
        run = fit(tmp_path / "run", *options, "--scripted.kill-at", 11, status=1)
        settles(lambda: server.curve(name, "train/loss"), logged_curve(run, "train/loss"))
        assert run.series("step")[-1] == 10

        # Another rate, so that the steps that come again can be told from the first.
        run = fit(tmp_path / "run", *options, "--optim.lr", 0.1, "--allow-changes")
        for metric in ("train/loss", "lr", ODD_NAME):
            settles(lambda m=metric: server.curve(name, m), logged_curve(run, metric))

        tag = ODD_NAME + "/rank-1"
        steps = list(range(2, 13, 2))
        assert server.curve(name, tag + "/scalar") == [(step, 100 * step + 1) for step in steps]
        for route, kind in [("images/images", "/image"), ("audio/audio", "/audio")]:
            assert [item["step"] for item in server.get(route, run=name, tag=tag + kind)] == steps
        histograms = server.get("histograms/histograms", run=name, tag=tag + "/histogram")
        assert [(step, sum(b[2] for b in buckets)) for _, step, buckets in histograms] == [
            (step, 3) for step in steps
        ]
        page = server.get("text/text", run=name, tag=tag, markdown="true")[0]["text"]
        assert re.findall("<.*?>", page) == ["<pre>", "<code>", "</code>", "</pre>"]
        assert html.unescape(re.sub("<.*?>", "", page)) == ODD_TEXT.replace("\x02", "") + "\n"

        statuses = ["STATUS_UNKNOWN", "STATUS_SUCCESS", "STATUS_FAILURE"]
        request = {"allowedStatuses": statuses, "sliceSize": 9}
        [group] = server.get("hparams/session_groups", request)["sessionGroups"]
        assert group["hparams"]["gallery.name"] == ODD_NAME
        metrics = {metric["name"]["tag"]: metric["value"] for metric in group["metricValues"]}
        assert metrics["val/loss"] == pytest.approx(run.series("val/loss")[-1])
