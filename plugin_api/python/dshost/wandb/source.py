"""Reads a run directory while the run goes on changing it."""

import json
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Record = dict[str, Any]


class UsageError(Exception):
    """The user must change the command."""


def parse_object(data: bytes) -> Record:
    """Empty unless it is a JSON object."""
    try:
        found = json.loads(data.decode("utf-8-sig", errors="replace"))
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return b""


def is_in_use(directory: Path) -> bool | None:
    """Whether the process that locked it is alive, or None if that is on another machine.

    To try the lock itself could turn away a run that is starting at that moment.
    """
    lock = directory / ".lock"
    match read_bytes(lock).decode(errors="replace").partition("\n")[0].split():
        case ["pid", pid, "on", host] if pid.isdigit():
            if host != socket.gethostname():
                return None
        case _:
            return False
    try:
        if Path("/proc", pid, "stat").read_text().rpartition(") ")[2].startswith("Z"):
            return False
        descriptors = list(Path("/proc", pid, "fd").iterdir())
    except PermissionError:
        return None
    except (FileNotFoundError, ProcessLookupError):
        return False
    return any(_is_same_file(descriptor, lock) for descriptor in descriptors)


def _is_same_file(a: Path, b: Path) -> bool:
    try:
        return a.samefile(b)
    except OSError:
        return False


class Tail:
    """The whole lines of a file, as they come. If a resume has cut it back, it starts over."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._start = 0  # of the last line that was read
        self._last = b""

    def read(self) -> Iterator[Record]:
        try:
            file = self._path.open("rb")
        except FileNotFoundError:
            return
        with file:
            file.seek(self._start)
            if file.read(len(self._last)) != self._last:
                self._start, self._last = file.seek(0), b""
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._start, self._last = self._start + len(self._last), line
                record = parse_object(line)
                if isinstance(record.get("step"), int):
                    yield record


class RunFiles:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.history = directory / "metrics.jsonl"
        self.media_index = directory / "media" / "index.jsonl"

    def run_id(self) -> str:
        """Empty until a training run has begun here."""
        text = read_bytes(self.directory / ".run-id").decode(errors="replace").strip()
        return text if text.isascii() and text.isalnum() else ""

    def config(self) -> Record:
        return parse_object(read_bytes(self.directory / "config.json"))

    def ending(self) -> Record | None:
        """The summary, once no process is at work. A run that left none was killed."""
        in_use = is_in_use(self.directory)
        summary = parse_object(read_bytes(self.directory / "summary.json"))
        if in_use or (in_use is None and not summary):
            return None
        return summary or {"status": "killed"}

    def stamp(self) -> list[tuple[int, int]]:
        """It changes whenever there is something new to read."""
        names = (".run-id", "config.json", "summary.json", self.history, self.media_index)
        stamps = []
        for name in names:
            try:
                status = (self.directory / name).stat()
            except FileNotFoundError:
                continue
            stamps.append((status.st_mtime_ns, status.st_size))
        return stamps
