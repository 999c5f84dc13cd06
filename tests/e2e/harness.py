"""Runs the built dshost as a user would, and reads what it leaves."""

import json
import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("DSHOST_BUILD", ROOT / "build")).resolve()
DSHOST = BUILD / "bin" / "dshost"
PLUGINS = BUILD / "lib" / "dshost"
TEST_PLUGINS = BUILD / "tests" / "lib"


def command(*arguments):
    return [str(DSHOST), *map(str, arguments)]


def environment(**extra):
    """The same on any machine: no GPU, no scheduler, and the tests' own plugins in reach."""
    launchers = ("SLURM_", "DSHOST_", "RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "TORCHEL", "OMPI_")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(launchers)}
    return inherited | {"CUDA_VISIBLE_DEVICES": "", "DSHOST_PLUGIN_PATH": str(TEST_PLUGINS)} | extra


def dshost(*arguments, status=0, cwd=None, env=None, timeout=300):
    """Runs to the end and insists on the exit status."""
    result = subprocess.run(
        command(*arguments),
        cwd=cwd,
        env=environment(**(env or {})),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
        check=False,
    )
    assert result.returncode == status, f"status {result.returncode}:\n{result.stderr}"
    return result


@dataclass
class Run:
    directory: Path
    stderr: str = ""

    @property
    def summary(self):
        return json.loads((self.directory / "summary.json").read_text())

    @property
    def config(self):
        return json.loads((self.directory / "config.json").read_text())

    @property
    def rows(self):
        lines = (self.directory / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    @property
    def weights_hash(self):
        return self.summary["weights_hash"]

    @property
    def checkpoints(self):
        """The steps that have one."""
        return sorted(int(p.name[5:]) for p in self.directory.glob("checkpoints/step-*"))

    def series(self, name):
        return [row[name] for row in self.rows if name in row]

    def history(self):
        """The rows without their timings, which alone may differ between equal runs."""
        return [{k: v for k, v in row.items() if not k.startswith("time/")} for row in self.rows]


def fit(directory, *arguments, status=0, **options):
    """Trains with one thread a rank, so that results do not depend on the machine's cores."""
    result = dshost("--run-dir", directory, "--threads", 1, *arguments, status=status, **options)
    return Run(Path(directory), result.stderr)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def fingerprint(run):
    """All that must be the same whether or not a run was interrupted."""
    folder = run.directory / "checkpoints"
    kept = {
        path.name: [(path / f"{part}.safetensors").read_bytes() for part in ("model", "optimizer")]
        for path in folder.glob("step-*")
    }
    # These tell how the run went: `plugins` also lists those that took part in only one start.
    course = ("samples_per_second", "time", "plugins")
    summary = {name: value for name, value in run.summary.items() if name not in course}
    return summary, run.history(), (folder / "best").resolve().name, kept
