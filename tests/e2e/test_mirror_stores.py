"""The real rclone against small imitations of S3 and B2 on loopback."""

import contextlib
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from mirrors import stop_at, train


class Store(BaseHTTPRequestHandler):
    def __getattr__(self, name):
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self.serve

    def log_message(self, *_):
        pass

    def serve(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply, *headers = self.answer(unquote(url.path), dict(parse_qsl(url.query)), body)
        reply = reply if isinstance(reply, bytes) else reply.encode()
        self.send_response(status)
        for name, value in [("Content-Length", len(reply)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply)

    def entries(self, prefix, delimiter):
        """The files under `prefix`, and the folders that `delimiter` makes of the deeper ones."""
        names = sorted(name for name in list(self.server.files) if name.startswith(prefix))
        deeper = [name for name in names if delimiter and "/" in name[len(prefix) :]]
        folders = sorted({name[: name.index("/", len(prefix)) + 1] for name in deeper})
        return [name for name in names if name not in deeper], folders


class S3(Store):
    """Its key may not create buckets, nor write under locked/. Only `bucket` exists."""

    def answer(self, path, query, body):
        files = self.server.files
        bucket, _, key = path[1:].partition("/")
        if self.command == "PUT" and (not key or key.startswith("locked/")):
            return 403, "<Error><Code>AccessDenied</Code><Message>Not this key</Message></Error>"
        if bucket != "bucket":
            return 404, "<Error><Code>NoSuchBucket</Code></Error>"
        if not key:
            names, folders = self.entries(query.get("prefix", ""), query.get("delimiter"))
            rows = [
                f"<Contents><Key>{name}</Key><Size>{len(files[name])}</Size></Contents>"
                for name in names
            ]
            rows += [f"<CommonPrefixes><Prefix>{f}</Prefix></CommonPrefixes>" for f in folders]
            return 200, f"<ListBucketResult>{''.join(rows)}</ListBucketResult>"
        if self.command == "PUT":
            files[key] = body
        if key not in files:
            return 404, "<Error><Code>NoSuchKey</Code></Error>"
        if self.command == "DELETE":
            del files[key]
            return 204, ""
        tag = "ETag", f'"{hashlib.md5(files[key]).hexdigest()}"'
        return 200, "" if self.command == "PUT" else files[key], tag


class B2(Store):
    """A file that is hidden still counts, as it does towards the real one's quota."""

    def answer(self, path, query, body):
        files, call = self.server.files, path.rpartition("/")[2]
        if path == "/upload":
            name = unquote(self.headers["X-Bz-File-Name"])
            has_suffix = self.headers["X-Bz-Content-Sha1"] == "hex_digits_at_end"
            files[name] = body[:-40] if has_suffix else body
            return 200, json.dumps(self.describe(name))
        if path.startswith("/file/") or call == "b2_download_file_by_id":
            name = query.get("fileId") or path.removeprefix("/file/bucket/")
            if name not in files:
                return 404, json.dumps({"status": 404, "code": "not_found"})
            digest = "X-Bz-Content-Sha1", hashlib.sha1(files[name]).hexdigest()
            return 200, files[name], ("X-Bz-File-Id", name), ("X-Bz-File-Name", name), digest
        request, url = json.loads(body or "{}"), self.server.url
        if call == "b2_delete_file_version":
            del files[request["fileName"]]
        reply = {"apiUrl": url, "downloadUrl": url, "uploadUrl": f"{url}/upload"}
        reply["apiInfo"] = {"storageApi": dict(reply)}
        reply["buckets"] = [{"bucketId": "1", "bucketName": "bucket"}]
        names, folders = self.entries(request.get("prefix", ""), request.get("delimiter"))
        reply["files"] = [self.describe(name) for name in names]
        reply["files"] += [{"fileName": name, "action": "folder"} for name in folders]
        return 200, json.dumps(reply | {"bucketId": "1"})

    def describe(self, name):
        data = self.server.files.get(name, b"")
        described = {"fileId": name, "fileName": name, "action": "upload"}
        sizes = {"size": len(data), "contentLength": len(data)}
        return described | sizes | {"contentSha1": hashlib.sha1(data).hexdigest()}


class Proxy(Store):
    def answer(self, *_):
        return 404, ""


@contextlib.contextmanager
def serving(handler, **settings):
    """Makes it the remote `store:`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.files, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        settings["endpoint"] = server.url
        server.env = {f"RCLONE_CONFIG_STORE_{k.upper()}": value for k, value in settings.items()}
        server.env["AWS_CA_BUNDLE"] = ""
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()


def serving_s3(handler=S3):
    keys = {"access_key_id": "me", "secret_access_key": "imitation"}
    return serving(handler, type="s3", provider="Other", **keys)


def steps_in(server):
    return sorted({int(name.split("step-")[1][:8]) for name in server.files if "step-" in name})


@pytest.mark.slow
def test_a_key_that_may_not_create_buckets_is_enough(tmp_path):
    directory = tmp_path / "run"
    with serving_s3() as server:
        stop_at(12, directory, "store:bucket/runs", env=server.env)
        assert steps_in(server) == [10, 12]
        shutil.rmtree(directory)
        resumed = stop_at(13, directory, "store:bucket/runs", env=server.env)
    assert "step-00000012" in resumed.stderr


def test_a_refusal_is_reported_with_its_cause(tmp_path):
    with serving_s3() as server:
        refused = train(tmp_path, "store:bucket/locked", env=server.env, status=1)
    assert "AccessDenied" in refused.stderr


def test_a_404_does_not_pass_for_an_empty_mirror(tmp_path):
    with serving_s3(Proxy) as server:
        refused = train(tmp_path, "store:bucket/runs", env=server.env, status=1)
    assert "cannot be read or written" in refused.stderr
    assert not (tmp_path / "config.json").exists()


@pytest.mark.slow
def test_what_retention_deletes_on_b2_is_gone(tmp_path):
    with serving(B2, type="b2", account="me", key="imitation") as server:
        stop_at(3, tmp_path, "store:bucket/runs", env=server.env)
        assert steps_in(server) == [3]
        stopped = stop_at(12, tmp_path, "store:bucket/runs", env=server.env)
        assert steps_in(server) == stopped.checkpoints == [10, 12]
