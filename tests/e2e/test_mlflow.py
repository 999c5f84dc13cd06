"""The `mlflow` plugin and dshost-mlflow, against a real MLflow server where one is needed."""

import collections
import json
import math
import shutil
import signal
import sys
import time
import uuid

import pytest

from harness import Run, dshost, fit, wait_until
from processes import finish, launched, logged_step, ranks_of, run_until, send
from services import mock_server, reserved_port, silent_port
from tracking import (
    BASE,
    ENDLESS,
    ISOLATED,
    PLAIN,
    SAVING,
    Tracked,
    ask,
    fetch,
    mlflow_server,
    relay,
    send_later,
    train,
)

MEDIA = ["--plugin", "gallery", "--gallery.every", 10]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture
def absent():
    with reserved_port() as port:
        yield f"http://127.0.0.1:{port}"


def test_settings_metrics_and_media_of_two_ranks_arrive(tmp_path, server):
    text = '=1+1, "é損"'
    media = ["--plugin", "gallery", "--gallery.every", 20, "--gallery.every-rank=true"]
    names = ["--mlflow.experiment", f"it's {text} &x=%", "--mlflow.run-name", text]
    run = train(tmp_path, server.url, *BASE, "--devices", 2, *media, "--gallery.text", text, *names)
    tracked = Tracked(server, tmp_path)
    tracked.holds_exactly(run)
    assert (tracked.info["status"], tracked.info["run_name"]) == ("FINISHED", text)
    assert tracked.info["run_id"] in run.stderr
    assert (tracked.params["optim.lr"], tracked.params["gallery.text"]) == ("0.01", text)
    assert tracked.points("scalar/rank-1") == [(20, 2001)]
    assert (
        sum(json.loads(tracked.artifact("histograms/histogram/rank-1/step-20.json"))["counts"]) == 3
    )
    files = [path for path in tmp_path.glob("media/*/*") if path.suffix in (".png", ".wav")]
    assert len(files) == 4
    for path in files:
        assert tracked.artifact(path.relative_to(tmp_path)) == path.read_bytes()
    journal = [json.loads(line) for path in tmp_path.glob("mlflow/*.jsonl") for line in path.open()]
    texts = [r["artifact"] for r in journal if r.get("artifact", "").startswith("media/text")]
    assert [tracked.artifact(path).decode() for path in texts] == [text] * 2


@pytest.mark.parametrize("name", ['=../a "b",\\c//%s\tकि😀' + "損" * 100, "perte/é ñ:損失 λ"])
def test_any_name_and_any_value_arrive(tmp_path, server, name):
    scores = ["--scripted.name", name, "--scripted.scores", "nan,inf,-inf,0"]
    train(tmp_path, server.url, *SAVING, *scores)
    tracked = Tracked(server, tmp_path)
    real = {key: tracked.tags.get(f"dshost.name.{key}", key) for key in tracked.keys}
    (key,) = (key for key in real if real[key] == name)
    assert (key == name) == name.startswith("perte")
    largest = sys.float_info.max  # all that its database can hold
    values = [value for _, value in tracked.points(key)]
    assert values == pytest.approx([math.nan, largest, -largest, 0], nan_ok=True)


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_killed_run_goes_on_in_the_same_run_without_duplicates(tmp_path, server, has_checkpoint):
    options = [*ENDLESS, "--mlflow.uri", server.url]
    if has_checkpoint:
        train(tmp_path, "", *options, "--stop-at-step", 150, status=75)
    with launched(*options, "--run-dir", tmp_path, **ISOLATED) as killed:
        run_until(killed, lambda: logged_step(tmp_path) >= 500)
        killed.kill()
    wait_until(lambda: not ranks_of(killed))
    send_later(tmp_path, server.url)
    tracked = Tracked(server, tmp_path)
    last_step, _ = tracked.points("lr")[-1]
    assert (tracked.info["status"], last_step >= 400) == ("KILLED", True)

    run = train(tmp_path, "", *options, "--stop-at-step", last_step + 200, status=75)
    again = Tracked(server, tmp_path)
    assert again.info["run_id"] == tracked.info["run_id"]
    again.holds_exactly(run)


def test_changed_settings_and_a_restored_directory_keep_the_run(tmp_path, server):
    directory, mirror = tmp_path / "run", ["--ckpt.mirror", tmp_path / "mirror"]
    train(directory, server.url, *SAVING, *mirror, "--stop-at-step", 7, status=75)
    assert Tracked(server, directory).info["status"] == "KILLED"
    shutil.rmtree(directory)
    train(directory, server.url, *SAVING, *mirror)
    changes = ["--max-steps", 30, "--optim.lr", 0.1, "--allow-changes"]
    run = train(directory, server.url, *SAVING, *changes)
    tracked = Tracked(server, directory)
    tracked.holds_exactly(run)
    assert (tracked.params["max-steps"], tracked.tags["dshost.now.max-steps"]) == ("20", "30")
    assert (tracked.params["optim.lr"], tracked.tags["dshost.now.optim.lr"]) == ("0.01", "0.1")


def test_what_an_absent_server_missed_is_sent_later(tmp_path, server, absent):
    # More than one batch holds.
    run = train(tmp_path, absent, *BASE, "--max-steps", 300)
    assert "dshost-mlflow" in run.stderr
    assert "connect" in send_later(tmp_path, absent, status=1)
    for _ in range(2):
        send_later(tmp_path, server.url)
    tracked = Tracked(server, tmp_path)
    assert len(tracked.keys) * 300 > 1000
    assert tracked.info["status"] == "FINISHED"
    tracked.holds_exactly(run)


@pytest.mark.parametrize("stop", [10, 99])
def test_a_run_that_began_without_the_plugin_gets_its_whole_history(tmp_path, server, stop):
    fit(tmp_path, *PLAIN, "--stop-at-step", stop, status=75 if stop < 20 else 0)
    run = train(tmp_path, server.url, *BASE)
    Tracked(server, tmp_path).holds_exactly(run)


def test_a_run_that_finished_without_the_plugin_gets_the_rest_of_its_history(tmp_path, server):
    train(tmp_path, server.url, *BASE, "--stop-at-step", 10, status=75)
    fit(tmp_path, *PLAIN)
    run = train(tmp_path, server.url, *BASE)
    Tracked(server, tmp_path).holds_exactly(run)


def test_a_failure_is_reported_and_an_evaluation_is_a_run_of_its_own(tmp_path, server):
    train(tmp_path, server.url, *SAVING, "--scripted.scores", "1,2", status=1)
    send_later(tmp_path, server.url)
    env = ISOLATED | {"MLFLOW_TRACKING_URI": server.url}
    tested = dshost("test", "--config", tmp_path / "config.json", "--scripted.scores=", env=env)
    tracked = Tracked(server, tmp_path)
    assert tracked.info["status"] == "FAILED"
    assert "/runs/" in tested.stderr
    assert tracked.info["run_id"] not in tested.stderr


@pytest.mark.slow
def test_a_server_that_is_restarted_mid_run_holds_the_full_history(tmp_path, server):
    options = [*ENDLESS, "--val-every", 2000, "--log-every", 500]
    log = tmp_path / "logs" / "rank-0.log"
    with launched(*options, "--mlflow.uri", server.url, "--run-dir", tmp_path, **ISOLATED) as run:
        run_until(run, lambda: log.exists() and "logging to" in log.read_text())
        wait_until(lambda: Tracked(server, tmp_path).keys, 600)
        server.kill()
        step = logged_step(tmp_path)
        wait_until(lambda: "falling behind" in log.read_text(), 600)
        wait_until(lambda: logged_step(tmp_path) > step + 2000, 600)
        server.start()
        wait_until(lambda: "caught up" in log.read_text(), 600)
        send(run, run.pid, signal.SIGTERM)
        finish(run, 75)
    Tracked(server, tmp_path).holds_exactly(Run(tmp_path))


def test_a_server_that_never_answers_holds_up_nothing(tmp_path):
    with silent_port() as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        run = train(tmp_path, url, *BASE, "--mlflow.wait", 1)
    assert run.summary["step"] == 20
    assert "time to wait for it ran out" in run.stderr


@pytest.mark.slow
def test_a_run_goes_to_its_workspace_and_stays_there(tmp_path, absent):
    with mlflow_server(tmp_path, MLFLOW_ENABLE_WORKSPACES="true") as server:
        fetch(server, "3.0/mlflow/workspaces", {"name": "team"})
        env = {"MLFLOW_WORKSPACE": "team"}
        run = train(tmp_path / "a", server.url, *BASE, *MEDIA, env=env)
        tracked = Tracked(server, run.directory, "team")
        tracked.holds_exactly(run)
        assert tracked.artifact("histograms/histogram/step-20.json")
        assert f"{tracked.info['run_id']}?workspace=team" in run.stderr

        late = train(tmp_path / "b", absent, *BASE, env=env)
        send_later(late.directory, server.url)
        Tracked(server, late.directory, "team").holds_exactly(late)


def test_a_deleted_experiment_stays_deleted_and_has_a_successor(tmp_path, server):
    number = ask(server, "experiments/create", {"name": "gone"})["experiment_id"]
    env = {"MLFLOW_EXPERIMENT_ID": number}
    train(tmp_path, server.url, *SAVING, "--stop-at-step", 7, env=env, status=75)
    assert Tracked(server, tmp_path).experiment == "gone"

    ask(server, "experiments/delete", {"experiment_id": number})
    run = train(tmp_path, server.url, *SAVING, "--mlflow.experiment", "gone")
    assert "'gone' was deleted" in run.stderr
    send_later(tmp_path, server.url)
    tracked = Tracked(server, tmp_path)
    assert (tracked.experiment, tracked.info["status"]) == ("gone (2)", "FINISHED")
    tracked.holds_exactly(run)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A finished run of more than one batch, of which no server has heard."""
    directory = tmp_path_factory.mktemp("unsent")
    options = [*MEDIA, "--gallery.every", 150, "--gallery.text", "é" * 400, "--mlflow.wait", 0]
    with reserved_port() as port:
        train(directory, f"http://127.0.0.1:{port}", *BASE, "--max-steps", 300, *options)
    return directory


@pytest.fixture
def unsent(template, tmp_path):
    """A copy with an id of its own."""
    directory = shutil.copytree(template, tmp_path / "run", symlinks=True)
    run_id = uuid.uuid4().hex
    (directory / ".run-id").write_text(run_id)
    for path in list(directory.glob("mlflow/*.json*")):
        path.rename(path.with_stem(run_id))
    return Run(directory)


def items(request, kind):
    return json.loads(request.body).get(kind, []) if request.path.endswith("/log-batch") else []


def invalid(message):
    return 400, {"error_code": "INVALID_PARAMETER_VALUE", "message": message}


@pytest.mark.parametrize(("limit", "status"), [(500, 400), (250, 500)])
def test_a_param_is_shortened_for_an_older_server(server, unsent, limit, status):
    def answer(request):
        if any(len(each["value"].encode()) > limit for each in items(request, "params")):
            return status, invalid("too long")[1]
        return relay(server, request)

    with mock_server(answer) as url:
        assert f"first {limit} bytes of gallery.text" in send_later(unsent.directory, url)
    tracked = Tracked(server, unsent.directory)
    assert tracked.params["gallery.text"] == "é" * (limit // 2)
    assert tracked.tags["dshost.now.gallery.text"] == "é" * 400
    assert tracked.params["optim.lr"] == "0.01"
    assert tracked.points("lr")[-1][0] == 300


def test_what_is_refused_holds_up_nothing_and_can_be_sent_later(server, unsent):
    batches = []

    def answer(request):
        metrics = items(request, "metrics")
        batches.extend([metrics] if metrics else [])
        if len(metrics) > 600:
            return 413, b"<html>"
        if any(each["key"] == "lr" for each in metrics):
            return invalid("no such key")
        is_disliked = any(each["key"] == "optim.lr" for each in items(request, "params"))
        is_disliked |= any((each["key"], each["step"]) == ("val/loss", 10) for each in metrics)
        if is_disliked or request.path.endswith("step-150.json"):
            return 403, b"<html>"
        return relay(server, request)

    with mock_server(answer) as url:
        stderr = send_later(unsent.directory, url, status=1)
    assert stderr.count("leaving out") == 4
    assert len(batches) < 60, "each point of the refused key was tried"
    tracked = Tracked(server, unsent.directory)
    assert (tracked.info["status"], tracked.params["max-steps"]) == ("FINISHED", "300")
    assert [step for step, _ in tracked.points("val/loss")] == [5, *range(15, 301, 5)]
    assert len(tracked.points("train/loss")) == 300
    assert tracked.artifact("histograms/histogram/step-300.json")

    send_later(unsent.directory, server.url)
    tracked = Tracked(server, unsent.directory)
    tracked.holds_exactly(unsent)
    assert tracked.params["optim.lr"] == "0.01"
    assert tracked.artifact("histograms/histogram/step-150.json")


def test_no_record_is_blamed_for_a_run_that_was_deleted(server, unsent):
    deleted = []

    def answer(request):
        if items(request, "metrics") and not deleted:
            deleted.append(json.loads(request.body)["run_id"])
            ask(server, "runs/delete", {"run_id": deleted[0]})
        return relay(server, request)

    with mock_server(answer) as url:
        stderr = send_later(unsent.directory, url, status=1)
    assert "deleted" in stderr
    assert "leaving out" not in stderr
    send_later(unsent.directory, server.url)
    Tracked(server, unsent.directory).holds_exactly(unsent)


def test_the_end_of_a_run_waits_as_long_as_a_busy_server_asks(tmp_path, server):
    """It stays busy for longer than three tries take, and for good if it is asked too soon."""
    refusals = [(429, 2), (503, 1), (429, None)]
    free_at = 0

    def answer(request):
        nonlocal free_at
        if time.monotonic() < free_at:
            free_at = math.inf
            return 403, {}
        if request.path.endswith("runs/update") and refusals:
            status, seconds = refusals.pop()
            free_at = time.monotonic() + (seconds or 0)
            return (status, {}, ("Retry-After", seconds)) if seconds else (status, {})
        return relay(server, request)

    with mock_server(answer) as url:
        train(tmp_path, url, *BASE)
    assert Tracked(server, tmp_path).info["status"] == "FINISHED"


def test_a_pause_that_is_too_long_is_reported(unsent):
    asked = []

    def answer(request):
        asked.append(request)
        return 429, {}, ("Retry-After", "Fri, 01 Jan 2100 00:00:00 GMT")

    with mock_server(answer) as url:
        assert "asks for a pause" in send_later(unsent.directory, url, status=1)
    assert len(asked) == 1


@pytest.mark.parametrize("offers_ranges", [True, False])
def test_steps_that_come_again_cost_no_more_than_their_own_points(server, unsent, offers_ranges):
    send_later(unsent.directory, server.url)
    # As if the process had died before it could note its last delivery.
    (journal,) = unsent.directory.glob("mlflow/*.jsonl")
    note = journal.with_suffix(".json")
    sent = sum(len(line) for line in journal.open("rb") if json.loads(line)["step"] <= 290)
    note.write_text(json.dumps(json.loads(note.read_text()) | {"sent": sent}))
    points = collections.Counter()

    def answer(request):
        if "bulk-interval" in request.path and not offers_ranges:
            return 404, b"<html>"
        status, body = relay(server, request)
        points["sent"] += len(items(request, "metrics"))
        points["fetched"] += len(json.loads(body).get("metrics", []))
        return status, body

    with mock_server(answer) as url:
        send_later(unsent.directory, url)
    assert points["sent"] == 0
    assert not offers_ranges or points["fetched"] <= 10 * len(
        Tracked(server, unsent.directory).keys
    )


@pytest.mark.slow
def test_a_history_that_the_server_would_sample_is_not_sent_twice(tmp_path, server):
    run = train(tmp_path, server.url, *BASE, "--max-steps", 3000, "--val-every", 1000)
    (note,) = tmp_path.glob("mlflow/*.json")
    note.write_text(json.dumps(json.loads(note.read_text()) | {"sent": 0}))
    sent = []

    def answer(request):
        sent.extend(items(request, "metrics"))
        return relay(server, request)

    with mock_server(answer) as url:
        send_later(tmp_path, url)
    assert sent == []
    Tracked(server, tmp_path).holds_exactly(run)
