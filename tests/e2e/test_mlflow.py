"""The `mlflow` plugin and dshost-mlflow, against a real MLflow server where one is needed."""

import base64
import http.server
import json
import math
import shutil
import signal
import subprocess
import sys
import threading
import urllib.parse
import urllib.request

import pytest

from harness import BUILD, Run, dshost, environment, fit, wait_until
from processes import finish, launched, logged_step, ranks_of, run_until, send
from services import HERMETIC, Server, files_holding, reserved_port, silent_port

PLAIN = ["toy", "--max-steps", 20, "--val-every", 5, "--log-every", 1]
BASE = [*PLAIN, "--plugin", "mlflow", "--mlflow.wait", "10m"]
SAVING = [*BASE, "--plugin", "ckpt", "--ckpt.every", 5, "--plugin", "scripted"]
ENDLESS = [*BASE, "--max-steps", 10**8, "--val-every", 200, "--log-every", 100]
SECRET = "correct-horse-battery"


def train(directory, url, *options, env=None, **keywords):
    env = HERMETIC | {"MLFLOW_TRACKING_URI": url} | (env or {})
    return fit(directory, *options, env=env, **keywords)


def send_later(directory, url, status=0):
    env = environment(**HERMETIC | {"MLFLOW_TRACKING_URI": url})
    command = [BUILD / "bin" / "dshost-mlflow", directory]
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr
    return result.stderr


class Tracked:
    """The one run that a server holds for a directory."""

    def __init__(self, server, directory):
        self._url = server.url
        experiments = self._ask("mlflow/experiments/search", {"max_results": 100})["experiments"]
        query = {
            "experiment_ids": [each["experiment_id"] for each in experiments],
            "filter": f"tags.`dshost.run_id` = '{(directory / '.run-id').read_text()}'",
        }
        (run,) = self._ask("mlflow/runs/search", query)["runs"]
        self.info, self.keys = run["info"], {each["key"] for each in run["data"].get("metrics", [])}
        self.params = {each["key"]: each["value"] for each in run["data"].get("params", [])}
        self.tags = {each["key"]: each["value"] for each in run["data"]["tags"]}

    def _fetch(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} if data else {}
        request = urllib.request.Request(f"{self._url}/api/2.0/{path}", data, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.read()

    def _ask(self, path, body=None):
        return json.loads(self._fetch(path, body))

    def points(self, key):
        query = {"run_id": self.info["run_id"], "metric_key": key, "max_results": 25000}
        found = self._ask(f"mlflow/metrics/get-history?{urllib.parse.urlencode(query)}")
        points = [(int(p["step"]), float(p["value"])) for p in found.get("metrics", [])]
        return sorted(points, key=lambda point: point[0])

    def artifact(self, path):
        root = self.info["artifact_uri"].removeprefix("mlflow-artifacts:")
        return self._fetch(f"mlflow-artifacts/artifacts{root}/{path}")

    def holds_exactly(self, run):
        for name in ("train/loss", "val/loss", "lr"):
            assert self.points(name) == [(r["step"], r[name]) for r in run.rows if name in r]
        for name in self.keys:
            steps = [step for step, _ in self.points(name)]
            assert len(steps) == len(set(steps)), name


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """MLflow's own application, without the job runners and workers of `mlflow server`."""
    folder = tmp_path_factory.mktemp("mlflow")
    with reserved_port() as port:
        command = [sys.executable, "-m", "uvicorn", "mlflow.server.fastapi_app:app"]
        env = {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "DO_NOT_TRACK": "true",
            "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{folder}/mlflow.db",
            "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
            "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(folder / "artifacts"),
            "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
        }
        server = Server(
            port, [*command, "--host", "127.0.0.1", "--port", port], folder / "log", env
        )
        try:
            server.start()
            yield server
        finally:
            server.kill()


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
    with launched(*options, "--run-dir", tmp_path, **HERMETIC) as killed:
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
    env = HERMETIC | {"MLFLOW_TRACKING_URI": server.url}
    tested = dshost("test", "--config", tmp_path / "config.json", "--scripted.scores=", env=env)
    tracked = Tracked(server, tmp_path)
    assert tracked.info["status"] == "FAILED"
    assert "/runs/" in tested.stderr
    assert tracked.info["run_id"] not in tested.stderr


@pytest.mark.slow
def test_a_server_that_is_restarted_mid_run_holds_the_full_history(tmp_path, server):
    options = [*ENDLESS, "--val-every", 2000, "--log-every", 500]
    log = tmp_path / "logs" / "rank-0.log"
    with launched(*options, "--mlflow.uri", server.url, "--run-dir", tmp_path, **HERMETIC) as run:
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


@pytest.fixture
def gateway():
    """It notes the credentials that it gets, and repeats them in an error."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.seen.add(self.headers["Authorization"])
            body = json.dumps({"error_code": "BAD", "message": f"not {SECRET}"}).encode()
            self.send_response(400)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as gateway:
        gateway.seen = set()
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        yield gateway
        gateway.shutdown()


BASIC = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()


@pytest.mark.parametrize(
    ("login", "env", "header"),
    [
        ("", {"MLFLOW_TRACKING_TOKEN": f"{SECRET}\r\n"}, f"Bearer {SECRET}"),
        ("", {"MLFLOW_TRACKING_USERNAME": "me", "MLFLOW_TRACKING_PASSWORD": SECRET}, BASIC),
        (f"me:{SECRET}@", {}, BASIC),
    ],
)
def test_credentials_reach_the_server_and_nothing_else(tmp_path, gateway, login, env, header):
    url = f"http://{login}127.0.0.1:{gateway.server_port}"
    run = train(tmp_path, url, *SAVING, "--stop-at-step", 7, env=env, status=75)
    assert gateway.seen == {header}
    assert "status 400" in run.stderr
    for secret in SECRET, header:
        assert secret not in run.stderr
        assert files_holding(secret, tmp_path) == []


@pytest.mark.parametrize(
    ("url", "options", "advice"),
    [
        ("", [], "MLFLOW_TRACKING_URI"),
        ("", ["--mlflow.uri", f"http://me:{SECRET}@127.0.0.1:1"], "MLFLOW_TRACKING_TOKEN"),
        (f"postgresql://me:{SECRET}@127.0.0.1/db", [], "mlflow server"),
        ("./mlruns", [], "mlflow server"),
    ],
)
def test_an_address_that_will_not_do_is_refused(tmp_path, url, options, advice):
    run = train(tmp_path, url, *BASE, *options, status=2)
    assert advice in run.stderr
    assert SECRET not in run.stderr
    assert files_holding(SECRET, tmp_path) == []
