"""One dshost process, and the driver's side of its `tune` plugin."""

import contextlib
import fcntl
import json
import math
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from dshost.tune.command import Command, error_in, trial_environment
from dshost.tune.errors import FINISHED, STOPPED
from dshost.tune.slots import Slot
from dshost.tune.space import Value

CONSOLE_LOG = Path("logs/console.log")
LOG_TAIL = 8192


@dataclass(frozen=True)
class Report:
    """A validation. With a checkpoint, it is the same validation again, now that it is saved."""

    validation: int
    step: int
    last: bool
    metrics: dict[str, float]
    checkpoint: str | None = None


@dataclass(frozen=True)
class Ending:
    status: int  # negative if a signal ended the process
    error: str = ""
    step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def was_interrupted(self) -> bool:
        """Whether something outside the run ended it, so that it may well go on."""
        return self.status == STOPPED or self.status < 0 or "killed by SIGKILL" in self.error

    @property
    def diverged(self) -> bool:
        return "not finite" in self.error


def numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """JSON has null for NaN and infinity."""
    return {name: math.nan if value is None else value for name, value in metrics.items()}


def lock_trial(run_dir: Path) -> BinaryIO | None:
    """A trial's processes inherit this lock, so it is free only when the last of them has ended."""
    (run_dir / CONSOLE_LOG).parent.mkdir(parents=True, exist_ok=True)
    lock = (run_dir / ".trial").open("ab")
    if try_lock(lock):
        return lock
    lock.close()
    return None


def try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some cluster file systems have no locks. dshost's own does without them.
    return True


@contextlib.contextmanager
def pinned(cpus: tuple[int, ...]) -> Iterator[None]:
    """A child inherits the affinity of the thread that starts it."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus or before)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


class TrialProcess:
    """The trial saves and exits by itself once this object, or its whole process, is gone."""

    def __init__(
        self,
        command: Command,
        values: Mapping[str, Value],
        run_dir: Path,
        lock: BinaryIO,
        slot: Slot,
        verb: str = "fit",
    ) -> None:
        self._output = run_dir if verb == "fit" else run_dir / verb
        self._log = run_dir / CONSOLE_LOG
        self._received = b""
        self._socket, theirs = socket.socketpair()
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(slot.gpus)} if slot.gpus else {}
        if slot.threads:
            command = command.with_defaults({"threads": slot.threads})
        values = {**values, "run-dir": str(run_dir), "tune.socket": theirs.fileno()}
        with lock, theirs, self._log.open("ab") as log, pinned(slot.cpus):
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                command.line(verb, values),
                cwd=command.cwd,
                env=trial_environment() | visible,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=(theirs.fileno(), lock.fileno()),
                start_new_session=True,  # Ctrl-C is for the driver, which stops its trials
            )

    def fileno(self) -> int:
        """Readable when `receive` has something to tell."""
        return self._socket.fileno()

    def receive(self, seconds: float = 0) -> Report | Ending | None:
        """The trial waits for an `answer` to each report."""
        has_ended = self._process.poll() is not None
        while b"\n" not in self._received:
            if not select.select([self], [], [], 0 if has_ended else seconds)[0]:
                return self.wait() if has_ended else None
            more = b""
            with contextlib.suppress(ConnectionError):
                more = self._socket.recv(1 << 16)
            if not more:
                return self.wait()
            self._received += more
        line, _, self._received = self._received.partition(b"\n")
        sent = json.loads(line)
        metrics = numbers(sent["metrics"])
        return Report(sent["validation"], sent["step"], sent["last"], metrics, sent["checkpoint"])

    def answer(self, report: Report, go_on: bool = True) -> None:
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(f"{'continue' if go_on else 'stop'} {report.step}\n".encode())

    def stop(self) -> None:
        """Asks the trial to save and exit."""
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> Ending:
        """Hangs up, so a trial that is still running saves and exits."""
        self._socket.close()
        status = self._process.wait()
        if status == FINISHED:
            summary = json.loads((self._output / "summary.json").read_bytes())
            return Ending(status, step=summary["step"], metrics=numbers(summary["metrics"]))
        if status < 0:
            return Ending(status, f"dshost was ended by a signal ({signal.strsignal(-status)})")
        if status == STOPPED:
            return Ending(status, "it was stopped from outside")
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, log.seek(0, os.SEEK_END) - LOG_TAIL))
            error = error_in(log.read().decode(errors="replace"))
        return Ending(status, error or f"dshost ended with status {status}")


def wait_for_lock(run_dir: Path) -> BinaryIO:
    while (lock := lock_trial(run_dir)) is None:
        time.sleep(0.1)
    return lock
