"""The ways into an MLflow server, against mocks that note what they are given."""

import base64
import hashlib
import hmac
import json
import os
import re
import shutil
import ssl
import subprocess

import pytest

from services import files_holding, mock_server, reserved_port
from tracking import BASE, SAVING, SECRET, send_later, train


def basic(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


BASIC = basic(f"me:{SECRET}")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


class Accepting:
    """Takes a whole run, and notes the requests."""

    def __init__(self):
        self.requests = []

    def __call__(self, request):
        self.requests.append(request)
        info = {"run_id": "1", "artifact_uri": "mlflow-artifacts:/1"}
        return 200, {"experiment": {"experiment_id": "1", "name": "toy"}, "run": {"info": info}}

    def headers(self, name):
        return {request.headers[name] for request in self.requests}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unsent")
    options = ["--plugin", "gallery", "--gallery.every", 20, "--mlflow.experiment", "a b/é&=+~"]
    with reserved_port() as port:
        train(directory, f"http://127.0.0.1:{port}", *BASE, *options, "--mlflow.wait", 0)
    return directory


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def send(template, tmp_path, home):
    """Sends a run with media. No `aws` but a test's own is in reach, and no secret gets out."""
    directory = shutil.copytree(template, tmp_path / "run", symlinks=True)
    own = {name: "" for name in os.environ if name.startswith("AWS_")}
    own |= {"HOME": str(home), "PATH": str(home / "bin")}

    def send(url, env=None, status=0):
        stderr = send_later(directory, url, status, own | (env or {}))
        for secret in SECRET, BASIC:
            assert secret not in stderr
            assert files_holding(secret, directory) == []
        return stderr

    return send


@pytest.mark.parametrize(
    ("login", "env", "header"),
    [
        ("", {"MLFLOW_TRACKING_TOKEN": f"{SECRET}\r\n"}, f"Bearer {SECRET}"),
        ("", {"MLFLOW_TRACKING_USERNAME": "me", "MLFLOW_TRACKING_PASSWORD": SECRET}, BASIC),
        (f"me:{SECRET}@", {}, BASIC),
    ],
)
def test_credentials_reach_the_server_and_nothing_else(tmp_path, login, env, header):
    seen = set()

    def repeat(request):
        seen.add(request.headers["Authorization"])
        said = SECRET if login else request.headers["Authorization"]
        return 400, {"error_code": "BAD", "message": f"not {said}"}

    with mock_server(repeat) as url:
        url = url.replace("//", f"//{login}")
        run = train(tmp_path, url, *SAVING, "--stop-at-step", 7, env=env, status=75)
    assert seen == {header}
    assert "status 400" in run.stderr
    for secret in SECRET, header:
        assert secret not in run.stderr
        assert files_holding(secret, tmp_path) == []


CREDENTIALS = {
    ".mlflow/credentials": "# Mine: all of it\n[other]\nmlflow_tracking_username = you\n[mlflow]\n"
    f"MLFLOW_TRACKING_USERNAME: me\r\nmlflow_tracking_password = {SECRET}:=#%%\n"
}


@pytest.mark.parametrize(
    ("files", "env", "header"),
    [
        (CREDENTIALS, {}, basic(f"me:{SECRET}:=#%")),
        (CREDENTIALS, {"MLFLOW_TRACKING_USERNAME": "i"}, basic(f"i:{SECRET}:=#%")),
        (CREDENTIALS, {"MLFLOW_TRACKING_TOKEN": "token"}, "Bearer token"),
        ({".netrc": f"machine 127.0.0.1 login me password {SECRET}\n"}, {}, BASIC),
        ({".netrc": f"machine other.invalid login me password {SECRET}\n"}, {}, None),
    ],
)
def test_a_login_is_read_from_the_home_directory(home, send, files, env, header):
    write(home, files)
    with mock_server(server := Accepting()) as url:
        send(url, env)
    assert server.headers("Authorization") == {header}


def test_a_redirect_takes_no_credentials_elsewhere(home, send):
    write(home, CREDENTIALS)
    with (
        mock_server(other := Accepting()) as elsewhere,
        mock_server(lambda request: (307, {}, ("Location", elsewhere + request.path))) as url,
    ):
        assert "status 307" in send(url, status=1)
    assert other.requests == []


def test_the_workspace_is_named_in_every_request_and_kept_until_it_is_cleared(send):
    for env, header in ({"MLFLOW_WORKSPACE": " team "}, "team"), (None, "team"):
        with mock_server(server := Accepting()) as url:
            send(url, env)
        assert server.headers("X-MLFLOW-WORKSPACE") == {header}
    with mock_server(server := Accepting()) as url:
        send(url, {"MLFLOW_WORKSPACE": ""})
    assert server.headers("X-MLFLOW-WORKSPACE") == {None}


def test_a_certificate_is_checked_unless_the_user_says_not_to(tmp_path, send):
    def certify(name, address):
        key, certificate = tmp_path / f"{name}.key", tmp_path / name / "certificate.pem"
        certificate.parent.mkdir()
        request = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", f"/CN={name}"]
        request += ["-addext", f"subjectAltName={address}", "-keyout", key, "-out", certificate]
        for arguments in request, ["rehash", certificate.parent]:
            subprocess.run(["openssl", *arguments], check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        return context, certificate

    fitting, certificate = certify("fitting", "IP:127.0.0.1")
    with mock_server(Accepting(), fitting) as url:
        assert "certificate" in send(url, {"MLFLOW_TRACKING_INSECURE_TLS": "false"}, status=1)
        send(url, {"MLFLOW_TRACKING_SERVER_CERT_PATH": str(certificate.parent)})
        send(url, {"REQUESTS_CA_BUNDLE": str(certificate)})
    insecure = {"MLFLOW_TRACKING_INSECURE_TLS": "True"}
    with mock_server(Accepting(), certify("misnamed", "DNS:other.invalid")[0]) as url:
        send(url, insecure)
        send(url, insecure | {"MLFLOW_TRACKING_SERVER_CERT_PATH": str(certificate)}, status=1)


def is_signed(request, key_id, region):
    """By version 4 of AWS's signatures, for its API Gateway."""
    pattern = r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
    given_id, scope, names, signature = re.fullmatch(
        pattern, request.headers["Authorization"]
    ).groups()
    time = request.headers["X-Amz-Date"]
    if (given_id, scope) != (key_id, f"{time[:8]}/{region}/execute-api/aws4_request"):
        return False
    path, _, query = request.path.partition("?")
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    parts = [request.method, path, "&".join(sorted(query.split("&"))), headers, names]
    canonical = "\n".join([*parts, hashlib.sha256(request.body).hexdigest()])
    text = f"AWS4-HMAC-SHA256\n{time}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
    key = f"AWS4{SECRET}".encode()
    for part in [*scope.split("/"), text]:
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex() == signature


SIGV4 = {"MLFLOW_TRACKING_AWS_SIGV4": "true"}
REGION = {"AWS_DEFAULT_REGION": "eu-west-1"}
AWS_KEYS = {"AWS_ACCESS_KEY_ID": "ID", "AWS_SECRET_ACCESS_KEY": SECRET}
AWS_FILES = {
    ".aws/config": "[default]\nregion = us-east-1\n[profile lab]\nregion = eu-west-1\n",
    ".aws/credentials": f"[lab]\naws_access_key_id = ID\naws_secret_access_key = {SECRET}\n",
}


@pytest.mark.parametrize(
    ("files", "env", "session"),
    [
        ({}, REGION | AWS_KEYS | {"AWS_SESSION_TOKEN": "s", "MLFLOW_WORKSPACE": "team"}, "s"),
        (AWS_FILES | CREDENTIALS, {"AWS_PROFILE": "lab"}, None),
    ],
)
def test_requests_are_signed_for_aws(home, send, files, env, session):
    write(home, files)
    with mock_server(server := Accepting()) as url:
        send(url, SIGV4 | env)
    assert {request.method for request in server.requests} == {"GET", "POST", "PUT"}
    assert all(is_signed(request, "ID", "eu-west-1") for request in server.requests)
    assert server.headers("X-Amz-Security-Token") == {session}


def test_the_keys_of_a_role_are_renewed_when_they_expire(home, send):
    def issue(key_id):
        keys = {"AccessKeyId": key_id, "SecretAccessKey": SECRET, "SessionToken": f"of-{key_id}"}
        write(home, {"bin/aws": f"#!/bin/sh\necho '{json.dumps(keys)}'\n"})
        (home / "bin/aws").chmod(0o755)

    def answer(request):
        if len(server.requests) < 2 or is_signed(request, "NEW", "eu-west-1"):
            return server(request)
        issue("NEW")
        return 403, {}

    server = Accepting()
    with mock_server(answer) as url:
        assert "needs keys" in send(url, SIGV4 | REGION, status=1)
        issue("OLD")
        send(url, SIGV4 | REGION)
    assert server.headers("X-Amz-Security-Token") == {"of-OLD", "of-NEW"}


@pytest.mark.parametrize(
    ("files", "env", "cause"),
    [
        ({".mlflow/credentials": f"[mlflow]\n{SECRET}\n"}, {}, "credentials:2"),
        ({}, {"MLFLOW_TRACKING_INSECURE_TLS": "yes"}, "must be true, false"),
        ({}, {"MLFLOW_WORKSPACE": "a\nb"}, "several lines"),
        ({}, SIGV4 | AWS_KEYS, "AWS_DEFAULT_REGION"),
    ],
)
def test_settings_that_will_not_do_are_refused(home, send, files, env, cause):
    write(home, files)
    with mock_server(server := Accepting()) as url:
        assert cause in send(url, env, status=2)
    assert server.requests == []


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
