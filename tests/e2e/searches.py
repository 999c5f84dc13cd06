"""Runs dshost-tune as a user would, and reads what it leaves."""

import contextlib
import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness import BUILD, ROOT, Run, environment, wait_until

TUNE = BUILD / "bin" / "dshost-tune"
TOY = ("toy", "--max-steps", 30, "--val-every", 10)
RATES = {"optim.lr": {"loguniform": [1e-4, 1e-1]}}
PATIENCE = 900
RAY_HELPERS = Path(__file__).parent / "tune_ray"


@dataclass
class Search:
    directory: Path
    stderr: str = ""

    @property
    def trials(self):
        files = sorted((self.directory / "trials").glob("*/trial.json"))
        return [json.loads(file.read_text()) for file in files]

    @property
    def states(self):
        return [trial["state"] for trial in self.trials]

    @property
    def best(self):
        return json.loads((self.directory / "best.json").read_text())

    @property
    def status(self):
        file = self.directory / "summary.json"
        return json.loads(file.read_text())["status"] if file.exists() else None

    def run(self, number):
        return Run(self.directory / "trials" / f"{number:04d}")

    def files_with(self, text):
        return files_with(text, self.directory)


def files_with(text, folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if text.encode() in path.read_bytes()]


def tune_line(directory, space, options, arguments):
    file = directory.parent / "space.json"
    file.write_text(json.dumps(space))
    return list(map(str, [TUNE, "--space", file, "--dir", directory, *options, "--", *arguments]))


def search(directory, space, options, arguments=TOY, status=0, env=None):
    """Runs to the end and insists on the exit status."""
    with searching(directory, space, options, arguments, env) as driver:
        return driver.finish(status)


@dataclass
class Driver:
    process: subprocess.Popen
    directory: Path
    log: Path

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None, PATIENCE)
        assert condition(), self.log.read_text()

    def finish(self, status):
        ended = self.process.wait(PATIENCE)
        assert ended == status, f"status {ended}:\n{self.log.read_text()}"
        return Search(self.directory, self.log.read_text())


@contextlib.contextmanager
def searching(directory, space, options, arguments=TOY, env=None):
    log = directory.parent / f"driver-{len(list(directory.parent.glob('driver-*')))}.log"
    line = tune_line(directory, space, options, arguments)
    with (
        log.open("w") as output,
        subprocess.Popen(
            line, env=environment(**(env or {})), stderr=output, start_new_session=True
        ) as process,
    ):
        try:
            yield Driver(process, directory, log)
        finally:
            process.kill()


class Gate:
    """Trials wait after one step until they are let through."""

    def __init__(self, folder, step):
        self.folder = folder / "gate"
        self.folder.mkdir()
        self.arguments = ("--plugin", "gate", "--gate.folder", self.folder, "--gate.step", step)

    def pid(self, number):
        """That of the rank 0 that came last, if one has."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            return int((self.folder / f"{number:04d}.pid").read_text())
        return None

    def open(self, *numbers):
        for name in [f"{number:04d}.open" for number in numbers] or ["open"]:
            (self.folder / name).touch()


@contextlib.contextmanager
def local_ray(folder):
    """Variables for a test's Ray, which must reach for no other host and leave no process."""
    connections = folder / "connections"
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:
        yield {
            "PYTHONPATH": f"{RAY_HELPERS}:{ROOT / 'plugin_api' / 'python'}",
            "PATH": f"{BUILD / 'bin'}:{os.environ['PATH']}",
            "DSHOST_TEST_CONNECTIONS": str(connections),
            "RAY_TMPDIR": scratch,
            "RAY_ADDRESS": "",
        }
        wait_until(lambda: not processes_naming(scratch) + processes_naming(folder), PATIENCE)
    assert "watching" in connections.read_text()
    assert "outside" not in connections.read_text()


def processes_naming(text):
    """The living processes with this text in their command line."""
    pids = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if str(text).encode() in file.read_bytes():
                pids.append(int(file.parent.name))
    return pids


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])


def environment_of(pid):
    entries = Path(f"/proc/{pid}/environ").read_text().split("\0")
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)
