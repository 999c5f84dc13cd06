"""Servers on loopback for the tests of the mirror, MLflow and W&B, and a search for leaks."""

import contextlib
import http.server
import json
import os
import signal
import socket
import subprocess
import threading
from dataclasses import dataclass
from email.message import Message
from pathlib import Path

from harness import wait_until

# Nothing here may go through a proxy, or pick up the user's own servers and credentials.
HERMETIC = {
    name: "" for name in os.environ if name.startswith(("MLFLOW_", "RCLONE_", "WANDB_"))
} | {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1", "RCLONE_CONFIG": os.devnull}


@contextlib.contextmanager
def reserved_port():
    """A port that refuses connections, and that no other program is given meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextlib.contextmanager
def silent_port():
    """A listening socket that never answers."""
    with socket.create_server(("127.0.0.1", 0), backlog=64) as listener:
        yield listener


class Server:
    """A program that listens on one port each time that it is started."""

    def __init__(self, port, command, log, env=None):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self._command, self._log = [str(word) for word in command], log
        self._env = os.environ | HERMETIC | (env or {})
        self._process = None

    def start(self):
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                self._command, env=self._env, stdout=log, stderr=log, start_new_session=True
            )
        wait_until(self._listens, 600)

    def _listens(self):
        assert self._process.poll() is None, self._log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self):
        if self._process is not None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None


@dataclass
class Request:
    method: str
    path: str
    headers: Message
    body: bytes


@contextlib.contextmanager
def mock_server(answer, tls=None):
    """Yields its URL. `answer(request)` gives a status, JSON or bytes, and any header pairs."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def serve(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply, *headers = answer(Request(self.command, self.path, self.headers, body))
            data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            self.send_response(status)
            for name, value in [("Content-Length", len(data)), *headers]:
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_POST = do_PUT = serve

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls is not None:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def files_holding(secret, *folders):
    return [
        path
        for folder in folders
        for path in Path(folder).rglob("*")
        if path.is_file() and secret.encode() in path.read_bytes()
    ]
