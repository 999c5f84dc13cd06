"""What the tests of MLflow share: commands, a real server, and a reader of what it holds."""

import contextlib
import json
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request

from harness import BUILD, environment, fit
from services import HERMETIC, Server, reserved_port

# Credentials are also read from the home directory.
ISOLATED = HERMETIC | {"HOME": "/nonexistent", "REQUESTS_CA_BUNDLE": "", "CURL_CA_BUNDLE": ""}
PLAIN = ["toy", "--max-steps", 20, "--val-every", 5, "--log-every", 1]
BASE = [*PLAIN, "--plugin", "mlflow", "--mlflow.wait", "10m"]
SAVING = [*BASE, "--plugin", "ckpt", "--ckpt.every", 5, "--plugin", "scripted"]
ENDLESS = [*BASE, "--max-steps", 10**8, "--val-every", 200, "--log-every", 100]
SECRET = "correct-horse-battery"


def train(directory, url, *options, env=None, **keywords):
    env = ISOLATED | {"MLFLOW_TRACKING_URI": url} | (env or {})
    return fit(directory, *options, env=env, **keywords)


def send_later(directory, url, status=0, env=None):
    env = environment(**ISOLATED | {"MLFLOW_TRACKING_URI": url} | (env or {}))
    command = [BUILD / "bin" / "dshost-mlflow", directory]
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr
    return result.stderr


def exchange(url, data=None, headers=None, method=None):
    """The status and the body of the answer."""
    request = urllib.request.Request(url, data, headers or {}, method=method)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read()


def fetch(server, path, body=None, workspace=None):
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json"} if data else {}
    headers |= {"X-MLFLOW-WORKSPACE": workspace} if workspace else {}
    status, reply = exchange(f"{server.url}/api/{path}", data, headers)
    assert status // 100 == 2, reply
    return reply


def ask(server, endpoint, body=None, workspace=None):
    return json.loads(fetch(server, f"2.0/mlflow/{endpoint}", body, workspace))


def relay(server, request):
    """Passes on a request that a mock server has received."""
    headers = {"Content-Type": request.headers["Content-Type"]} if request.body else {}
    return exchange(server.url + request.path, request.body or None, headers, request.method)


class Tracked:
    """The one run that a server holds for a directory."""

    def __init__(self, server, directory, workspace=None):
        self._server, self._workspace = server, workspace
        experiments = self._ask("experiments/search", {"max_results": 100})["experiments"]
        query = {
            "experiment_ids": [each["experiment_id"] for each in experiments],
            "filter": f"tags.`dshost.run_id` = '{(directory / '.run-id').read_text()}'",
        }
        (run,) = self._ask("runs/search", query)["runs"]
        names = {each["experiment_id"]: each["name"] for each in experiments}
        self.experiment = names[run["info"]["experiment_id"]]
        self.info, self.keys = run["info"], {each["key"] for each in run["data"].get("metrics", [])}
        self.params = {each["key"]: each["value"] for each in run["data"].get("params", [])}
        self.tags = {each["key"]: each["value"] for each in run["data"]["tags"]}

    def _ask(self, endpoint, body=None):
        return ask(self._server, endpoint, body, self._workspace)

    def points(self, key):
        query = {"run_id": self.info["run_id"], "metric_key": key, "max_results": 25000}
        found = self._ask(f"metrics/get-history?{urllib.parse.urlencode(query)}")
        points = [(int(p["step"]), float(p["value"])) for p in found.get("metrics", [])]
        return sorted(points, key=lambda point: point[0])

    def artifact(self, path):
        root = self.info["artifact_uri"].removeprefix("mlflow-artifacts:")
        return fetch(
            self._server, f"2.0/mlflow-artifacts/artifacts{root}/{path}", None, self._workspace
        )

    def holds_exactly(self, run):
        for name in ("train/loss", "val/loss", "lr"):
            assert self.points(name) == [(r["step"], r[name]) for r in run.rows if name in r]
        for name in self.keys:
            steps = [step for step, _ in self.points(name)]
            assert len(steps) == len(set(steps)), name


@contextlib.contextmanager
def mlflow_server(folder, **extra):
    """MLflow's own application, without the job runners and workers of `mlflow server`."""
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
            port, [*command, "--host", "127.0.0.1", "--port", port], folder / "log", env | extra
        )
        try:
            server.start()
            yield server
        finally:
            server.kill()
