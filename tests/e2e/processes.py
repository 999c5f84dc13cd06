"""Starts dshost in the background and watches its processes."""

import contextlib
import ipaddress
import json
import os
import re
import signal
import socket
import struct
import subprocess
import time
from pathlib import Path

from harness import command, environment


@contextlib.contextmanager
def launched(*arguments, cwd=None, **env):
    """A launcher in a process group of its own, as a shell starts it."""
    with subprocess.Popen(
        command("--threads", 1, *arguments),
        cwd=cwd,
        env=environment(**{name: str(value) for name, value in env.items()}),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as launcher:
        try:
            yield launcher
        finally:
            launcher.kill()


@contextlib.contextmanager
def held_at(step, directory, *arguments, **env):
    """A run that waits after `step`. The function that it yields lets it go on to its end."""
    gate = directory.with_name(f"{directory.name}-gate")
    gate.mkdir()
    holding = ["--plugin=gate", f"--gate.folder={gate}", f"--gate.step={step}"]
    with launched("--run-dir", directory, *holding, *arguments, **env) as launcher:
        run_until(launcher, lambda: any(gate.iterdir()))
        assert launcher.poll() is None, launcher.communicate()[1]

        def release(status=0):
            (gate / "open").touch()
            return finish(launcher, status)

        yield release


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def finish(launcher, *statuses):
    stderr = launcher.communicate(timeout=120)[1]
    assert launcher.returncode in statuses, f"status {launcher.returncode}:\n{stderr}"
    return stderr


def ranks_of(launcher):
    """The other living processes of its group, oldest first, even after it has died."""
    pids = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            state, _, group = stat.read_text().rpartition(") ")[2].split()[:3]
            if state != "Z" and int(group) == launcher.pid:
                pids.append(int(stat.parent.name))
    return sorted(set(pids) - {launcher.pid})


def listeners_of(pid):
    """The address and port of each TCP socket on which the process listens."""
    links = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.add(str(descriptor.readlink()))
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == "0A" and f"socket:[{row[9]}]" in links:
                address, port = row[1].split(":")
                words = [struct.pack("=I", int(word, 16)) for word in re.findall(".{8}", address)]
                yield ipaddress.ip_address(b"".join(words)), int(port, 16)


def run_until(launcher, condition):
    """Returns once the condition holds or the launcher has ended."""
    deadline = time.monotonic() + 120
    while not condition() and launcher.poll() is None:
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.001)


def aim_at(launcher, target, choice):
    """The argument of kill(2) for "launcher", "group" or "rank"."""
    if target == "rank":
        run_until(launcher, lambda: ranks_of(launcher))
        return choice.choice(ranks_of(launcher) or [launcher.pid])
    return -launcher.pid if target == "group" else launcher.pid


def send(launcher, pid, number=signal.SIGKILL):
    """Harmless if the run has just ended."""
    if launcher.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def logged_step(directory):
    """The step of the history's last whole row, or 0."""
    with contextlib.suppress(FileNotFoundError, IndexError):
        return json.loads((directory / "metrics.jsonl").read_text().split("\n")[-2])["step"]
    return 0
